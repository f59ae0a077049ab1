# Every process holds the whole draft. On a machine without GPUs this starts CPU processes.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
mixed_precision: "no" # set with --precision
