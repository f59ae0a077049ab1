# Shards the draft's weights, gradients and optimizer state.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 8
mixed_precision: "no" # set with --precision
deepspeed_config:
  zero_stage: 3
  deepspeed_multinode_launcher: standard
