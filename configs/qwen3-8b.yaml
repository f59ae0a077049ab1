# A starting point for 80 GB GPUs, not yet trained on a GPU. Add --data.
target: Qwen/Qwen3-8B
out: runs/qwen3-8b
template_kwargs: {enable_thinking: false} # as you serve it
max_length: 4096
max_new_tokens: 1024
block_size: 16
draft_layers: 5
global_batch: 32
anchors: 128
learning_rate: 1.0e-3
