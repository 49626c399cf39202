#!/usr/bin/env bash
# sbatch scripts/slurm.sbatch experiment=ms1mv3_r50 data.root=PATH 'eval.sets=[PATH]'
#
# Submit it from a folder that all nodes share, with the Python environment active.
#SBATCH --job-name=recognition
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=64
#SBATCH --time=24:00:00
#SBATCH --signal=B:USR1@300
#SBATCH --requeue
#SBATCH --open-mode=append
set -uo pipefail

export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 TORCH_ELASTIC_SHUTDOWN_TIMEOUT=240
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# Five minutes before the time limit: save, stop, and queue again.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID.0"' USR1

srun torchrun --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node=auto --max-restarts=3 \
  --rdzv-backend=c10d --rdzv-endpoint="$first_node:29400" --rdzv-id="$SLURM_JOB_ID" \
  -m recognition.train "$@" &
job=$!
wait "$job"
status=$?
if "$out_of_time"; then
  wait "$job" # The trap ended the first wait early.
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
