#!/usr/bin/env bash
# One report on this machine's GPUs, in under nine minutes. It needs the test extra.
# scripts/check_gpu.sh [--out FILE] [--faces SET --pairs SET] [--cpu]
exec python "$(dirname "$0")/checks/gpu_report.py" "$@"
