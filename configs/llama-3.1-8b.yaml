# A starting point for 80 GB GPUs, not yet trained on a GPU. Add --data.
target: meta-llama/Llama-3.1-8B-Instruct
out: runs/llama-3.1-8b
max_length: 4096
max_new_tokens: 1024
block_size: 10
draft_layers: 5
global_batch: 32
anchors: 128
learning_rate: 1.0e-3
