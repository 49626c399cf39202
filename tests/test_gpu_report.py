"""scripts/check_gpu.sh, with its option for a CPU."""

import os
import subprocess
import sys
from pathlib import Path

from tests.training.runs import ROOT


def check(folder, *options):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
    command = [ROOT / "scripts" / "check_gpu.sh", *options]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_the_report_goes_on_after_a_failure(tmp_path):
    parts = ["--only", "training", "head"]
    assert check(tmp_path, "--cpu", "--faces=absent", *parts).returncode == 1
    _, training, head = (tmp_path / "gpu-report.md").read_text().split("\n## ")
    assert "FAILED" in training
    assert "absent does not exist" in training
    assert ": passed" in head
    assert head.count("| 4,000 classes") == 4


def test_without_a_gpu_it_says_so(tmp_path):
    assert "sees no GPU" in check(tmp_path).stderr
    assert not list(tmp_path.iterdir())


def test_parts_that_found_no_time_are_no_success_and_the_defaults_come_first(tmp_path):
    ended = check(tmp_path, "--cpu", "--seconds=1")
    assert ended.returncode == 3
    assert "--only tests training speed collectives vit race" in ended.stdout
