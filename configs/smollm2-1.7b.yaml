# For a CPU. A pass of this target waits on memory, as a large one's does on a GPU.
target: HuggingFaceTB/SmolLM2-1.7B-Instruct
out: runs/smollm2-1.7b
# These counts take about an hour on two cores. With more time, raise both.
max_prompts: 576
steps: 169
minutes: 180
batch_size: 32
# The draft is as wide as the target, so it is kept small in every other way.
target_layer_ids: [1, 17, 22]
draft_heads: 12
draft_kv_heads: 4
draft_mlp_size: 768
global_batch: 32
