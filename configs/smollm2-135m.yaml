# The default run, for a CPU. Keys are flags: `blockdraft run --help` lists them.
target: HuggingFaceTB/SmolLM2-135M-Instruct
out: runs/smollm2-135m
minutes: 15
max_new_tokens: 128
block_size: 8
draft_layers: 1
