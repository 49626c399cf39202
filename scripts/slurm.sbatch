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
# scancel and pre-emption signal the ranks themselves, and give them only KillWait to save.
trap : TERM

# Some versions of Slurm do not pass --cpus-per-task on to srun.
srun --wait=60 ${SLURM_CPUS_PER_TASK:+--cpus-per-task="$SLURM_CPUS_PER_TASK"} \
  python -m recognition.launch --saved-status=0 \
  --nnodes="$SLURM_JOB_NUM_NODES" --nproc-per-node="${PET_NPROC_PER_NODE:-auto}" --max-restarts=3 \
  --rdzv-backend=c10d --rdzv-endpoint="$first_node:29400" --rdzv-id="$SLURM_JOB_ID" \
  -m recognition.train "$@" &
job=$!
# A trap ends a wait early.
while wait "$job"; status=$?; kill -0 "$job" 2>/dev/null; do :; done
if "$out_of_time"; then
  echo "The time limit is near, so the job queues itself again."
  exec scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
