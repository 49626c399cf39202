"""scripts/slurm.sbatch, against stand-ins for Slurm's commands."""

import os
import signal
import subprocess

import pytest

from tests.training.runs import ROOT, wait_until

STAND_INS = {
    "srun": """
        trap 'sleep 0.3; echo saved >> calls; exit 143' TERM
        echo $$ > pid; echo "srun $*" >> calls
        [ -z "$STATUS" ] || exit "$STATUS"
        while true; do sleep 0.05; done""",
    "scancel": 'kill -TERM "$(cat pid)"',
    "scontrol": '[ "$1" = show ] && printf "one\\ntwo\\n" || echo "scontrol $*" >> calls',
}


def submit(folder, status=""):
    for name, body in STAND_INS.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "one,two", "SLURM_JOB_NUM_NODES": "2"}
    environment = os.environ | job | {"PATH": f"{folder}:{os.environ['PATH']}", "STATUS": status}
    script = ["bash", ROOT / "scripts" / "slurm.sbatch", "seed=3"]
    return subprocess.Popen(script, cwd=folder, env=environment)


def test_at_the_time_limit_the_job_saves_and_then_requeues(tmp_path):
    job = submit(tmp_path)
    wait_until((tmp_path / "calls").exists)
    job.send_signal(signal.SIGUSR1)
    job.wait(60)
    launch, *rest = (tmp_path / "calls").read_text().splitlines()
    assert "--rdzv-endpoint=one:29400" in launch
    assert launch.endswith("-m recognition.train seed=3")
    assert rest == ["saved", "scontrol requeue 7"]


@pytest.mark.parametrize("status", [0, 1])
def test_a_finished_or_failed_job_is_not_requeued(tmp_path, status):
    assert submit(tmp_path, str(status)).wait(60) == status
    assert "requeue" not in (tmp_path / "calls").read_text()


def test_srun_gets_the_jobs_cpus_and_scancel_waits_for_the_save(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "64")
    job = submit(tmp_path)
    wait_until((tmp_path / "calls").exists)
    for pid in (job.pid, int((tmp_path / "pid").read_text())):
        os.kill(pid, signal.SIGTERM)
    assert job.wait(60) == 143
    launch, *rest = (tmp_path / "calls").read_text().splitlines()
    assert "--cpus-per-task=64" in launch
    assert rest == ["saved"]
