#!/usr/bin/env bash
# One report on this machine's GPUs, in about nine minutes. The project need not be installed.
# It needs the test extra, or else PyTorch and the wheels of scripts/gather_wheels.py.
# scripts/check_gpu.sh [--out FILE] [--faces SET --pairs SET] [--only PART ...] [--cpu]
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
export PYTHONPATH=$root${PYTHONPATH:+:$PYTHONPATH}
if [ -d "$root/gpu-wheels" ]; then
  # Into a folder of their own, so that this machine's Python stays as it is.
  packages=$(mktemp -d)
  trap 'rm -rf "$packages"' EXIT
  python3 -m pip install --quiet --no-index --no-deps --no-compile --target "$packages" \
    "$root"/gpu-wheels/*.whl
  PYTHONPATH=$packages:$PYTHONPATH
fi
python3 "$root/scripts/checks/gpu_report.py" "$@"
