# Shards the draft's weights, gradients and optimizer state.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
num_machines: 1
num_processes: 8
mixed_precision: "no" # set with --precision
fsdp_config:
  fsdp_version: 2
  fsdp_reshard_after_forward: true
