"""A Llama-like target's layers as C++ kernels for x86 CPUs, compiled on first use."""
