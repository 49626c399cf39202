#!/usr/bin/env bash
# Every GPU test and benchmark. It needs the test extra, and pytest and torchrun on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

gpus=$(python -c 'import torch; print(torch.cuda.device_count())')
if [ "$gpus" = 0 ]; then
  echo "error: PyTorch sees no GPU. Check the driver, and that torch is a CUDA build." >&2
  exit 1
fi
step=(step --device=cuda backbone=iresnet50 data.synthetic_classes=1000000 head.sample_rate=0.1)

pytest -m gpu
python -m recognition.benchmark head --device=cuda --heads sgd lamb plain dense pml
for option in channels_last=true channels_last=false compile=true; do
  echo "train.$option"
  python -m recognition.benchmark "${step[@]}" "train.$option"
done
if [ "$gpus" -gt 1 ]; then
  launch=(torchrun --standalone --nproc-per-node="$gpus" -m recognition.benchmark)
  "${launch[@]}" head --device=cuda --case="2e6,0.2,$((128 * gpus))"
  "${launch[@]}" "${step[@]}" train.batch_size=$((128 * gpus))
fi
