#!/bin/bash
# From the repository's root, with --out on a file system that the nodes share:
#   BACKEND=fsdp2 sbatch --nodes 4 train/slurm.sh train --config configs/qwen3-8b.yaml
# Five minutes before the time limit the job saves and ends. Submit it again to continue.
#SBATCH --job-name=blockdraft
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --signal=TERM@300
set -eu
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=280 # seconds to save in after a signal; torchrun gives 30

first=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
# The node's rank is known only on the node, so a shell there fills it in.
exec srun --kill-on-bad-exit=1 \
    sh -c 'exec accelerate launch --machine_rank "$SLURM_NODEID" "$@"' launch \
    --config_file "configs/accelerate/${BACKEND:-ddp}.yaml" \
    --num_machines "$SLURM_NNODES" --num_processes "$((SLURM_NNODES * SLURM_GPUS_ON_NODE))" \
    --main_process_ip "$first" --main_process_port "$((20000 + SLURM_JOB_ID % 10000))" \
    -m blockdraft "$@"
