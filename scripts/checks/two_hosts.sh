#!/usr/bin/env bash
# Two network namespaces train as two hosts of one job. One is killed and started again, and the
# model must equal that of a job never killed. It needs root, iproute2 and torchrun on PATH.
#
# scripts/checks/two_hosts.sh FOLDER
set -euo pipefail

folder=$(realpath -m "${1:?Name a new folder for the runs.}")
mkdir "$folder"
# Without the second, torchrun never tells a host that joins again where the workers meet.
export OMP_NUM_THREADS=1 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
spaces=("trainer-$$-0" "trainer-$$-1")
settings=(
  data=synthetic backbone.image_size=32 backbone.width=4 head.sample_rate=0.2 train.device=cpu
  train.batch_size=32 train.max_steps=600 checkpoint.every_steps=50 wandb.mode=disabled
)

kill_host() { ip netns pids "${spaces[$1]}" | xargs --no-run-if-empty kill -KILL; }

clean_up() {
  for host in 0 1; do
    kill_host "$host" || true
    ip netns delete "${spaces[$host]}" || true
  done
}

start_host() {
  ip netns exec "${spaces[$1]}" env GLOO_SOCKET_IFNAME=wire timeout 300 \
    torchrun --nnodes=2 --nproc-per-node=1 --max-restarts=3 --local-addr="10.77.0.$(($1 + 1))" \
    --rdzv-backend=c10d --rdzv-endpoint=10.77.0.1:29400 --rdzv-id=job \
    --rdzv-conf="is_host=$((1 - $1))" \
    -m recognition.train "${settings[@]}" output_dir="$folder/killed" >>"$folder/host-$1.log" 2>&1
}

trap clean_up EXIT
for space in "${spaces[@]}"; do ip netns add "$space"; done
ip link add wire netns "${spaces[0]}" type veth peer wire netns "${spaces[1]}"
for host in 0 1; do
  ip -n "${spaces[$host]}" address add "10.77.0.$((host + 1))/24" dev wire
  ip -n "${spaces[$host]}" link set wire up
  ip -n "${spaces[$host]}" link set lo up
done

start_host 0 &
survivor=$!
start_host 1 &
until compgen -G "$folder/killed/checkpoints/step-*" >/dev/null; do
  kill -0 "$survivor"
  sleep 0.1
done
kill_host 1
start_host 1
wait "$survivor"
grep -h "Resuming from step" "$folder"/host-*.log

torchrun --standalone --nproc-per-node=2 -m recognition.train "${settings[@]}" \
  output_dir="$folder/whole" >"$folder/whole.log" 2>&1
cmp "$folder"/{killed,whole}/model/model.safetensors
echo "The two hosts ended with the same weights as a job that was never killed."
