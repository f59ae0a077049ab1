"""FP8, MXFP8 and NVFP4: arithmetic, packing, linear layers."""
