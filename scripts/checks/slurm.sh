#!/usr/bin/env bash
# Runs scripts/slurm.sbatch under a real Slurm with two nodes on this host: a job that finishes, a
# typo, the time limit, and cancelling. It all happens in namespaces of its own, on loopback.
# It needs root, the Python environment on PATH, and Debian's slurmctld, slurmd, slurm-client,
# munge and iproute2.
#
# scripts/checks/slurm.sh FOLDER
set -euo pipefail

folder=$(realpath -m "${1:?Name a new folder for the cluster and its runs.}")
sbatch_file=$(realpath "$(dirname "$0")/../slurm.sbatch")
if [ "$$" != 1 ]; then
  mkdir "$folder"
  # When this script ends, so does every process in its namespace.
  exec unshare --net --uts --mount --pid --mount-proc --kill-child bash "$0" "$folder"
fi

cd "$folder"
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm's address look-up fails with only 127.0.0.1.
hostname first
echo "127.0.0.1 localhost first second" >hosts
mount --bind hosts /etc/hosts # Only within this namespace.
mkdir state spool log
export SLURM_CONF=$folder/slurm.conf OMP_NUM_THREADS=1 GLOO_SOCKET_IFNAME=lo
export PET_LOCAL_ADDR=127.0.0.1 PET_NPROC_PER_NODE=1
cat >slurm.conf <<CONF
ClusterName=check
SlurmctldHost=first(127.0.0.1)
SlurmUser=root
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket=$folder/munge.sock
StateSaveLocation=$folder/state
SlurmdSpoolDir=$folder/spool/%n
SlurmctldPidFile=$folder/slurmctld.pid
SlurmdPidFile=$folder/%n.pid
SlurmctldLogFile=$folder/log/slurmctld.log
SlurmdLogFile=$folder/log/%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
MailProg=/bin/true
NodeName=first NodeAddr=127.0.0.1 Port=16818 CPUs=1
NodeName=second NodeAddr=127.0.0.1 Port=16819 CPUs=1
PartitionName=main Nodes=ALL Default=YES State=UP
CONF
mungekey --create --keyfile="$folder/munge.key"
munged --force --socket="$folder/munge.sock" --key-file="$folder/munge.key" \
  --log-file="$folder/log/munged.log" --pid-file="$folder/munged.pid" --seed-file="$folder/munged.seed"
slurmctld
slurmd -N first
slurmd -N second

fail() { echo "error: $1 The logs are in $folder" >&2; exit 1; }

await() { # WHAT COMMAND...
  for _ in $(seq 600); do
    if "${@:2}" &>/dev/null; then return; fi
    sleep 0.5
  done
  fail "Waited in vain for $1."
}

submit() { # NAME SBATCH_OPTIONS OVERRIDES...
  log=$1.log
  # shellcheck disable=SC2086
  job=$(sbatch --parsable --gpus-per-node=0 --cpus-per-task=1 --output="$log" $2 "$sbatch_file" \
    data=synthetic backbone.image_size=32 backbone.width=4 train.batch_size=32 train.device=cpu \
    log.every_steps=20 wandb.mode=disabled "output_dir=$1" "${@:3}")
}

is() { scontrol show job "$job" | grep -E "JobState=($1) "; }
logged() { grep -E "$1" "$log"; }
is_calm() { ! logged "Traceback|Exited with exit code|^error" || fail "$log looks like a crash."; }

submit finishing --time=10 train.max_steps=40
await "the job's end" is "COMPLETED|FAILED"
is COMPLETED >/dev/null && [ -f finishing/model/model.json ] || fail "The job did not finish."
is_calm
logged "process\(es\)|^Finished"

submit typo --time=10 train.epocs=3
await "the job's end" is "COMPLETED|FAILED"
is FAILED >/dev/null || fail "A typo did not fail."
# Each node says it at most once.
[ "$(logged "Did you mean train.epochs" | wc -l)" -le 2 ] || fail "A typo was tried again."
! logged Traceback || fail "A typo gave a stack dump."
logged "Did you mean train.epochs" | head -n 1

submit limited "--time=10 --signal=B:USR1@60" train.max_steps=1000000
await "training" logged "^step"
elapsed=$(squeue --noheader --job="$job" --format=%M)
scontrol update job="$job" TimeLimit=$((10#${elapsed%%:*} + 2))
await "the job to queue itself again" is PENDING
scontrol update job="$job" TimeLimit=10
scontrol update job="$job" StartTime=now # A requeued job otherwise waits for two minutes.
await "the run to resume" logged "^Resuming"
lines=$(logged "^step" | wc -l)
has_gone_on() { [ "$(logged "^step" | wc -l)" -gt "$lines" ]; }
await "more training" has_gone_on
scancel "$job"
await "the job's end" is CANCELLED
is_calm
[ "$(logged "SIGTERM: saved step" | wc -l)" = 2 ] || fail "The limit and scancel did not each save."
logged "saved step|queues itself|^Resuming"
echo "The job finished, failed once on a typo, and saved at the time limit and when cancelled."
