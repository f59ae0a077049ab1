# A starting point for two or more 80 GB GPUs, not yet trained on a GPU. Add --data.
target: Qwen/Qwen3-Coder-30B-A3B-Instruct
out: runs/qwen3-coder-30b-a3b
shard_target: true
max_length: 4096
max_new_tokens: 1024
block_size: 16
draft_layers: 5
global_batch: 32
anchors: 128
learning_rate: 1.0e-3
