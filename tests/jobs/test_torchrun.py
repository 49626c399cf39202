"""Whole jobs under the real launcher: the demo, signals, dead workers and errors."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.cli.commands import succeed
from tests.training.runs import (
    ROOT,
    assert_identical,
    checkpoint,
    checkpoint_steps,
    is_gone,
    metrics,
    run,
    saved_tensors,
    settings,
    torchrun,
    wait_until,
)


def test_the_demo_learns_people_it_has_not_seen(tmp_path):
    folder = tmp_path / "run"
    # At half the image size, the demo takes a third of the time.
    overrides = [f"output_dir={folder}", "train.device=cpu", "backbone.image_size=56"]
    with torchrun(overrides, tmp_path / "log") as job:
        assert job.wait(400) == 0, (tmp_path / "log").read_text()
    scores = [
        value
        for line in metrics(folder)
        for key, value in line.items()
        if key.startswith("eval/") and key.endswith("/accuracy")
    ]
    first, *_, last = metrics(folder)
    assert last["train/accuracy"] > 0.98
    assert last["eval/demo/auc"] > first["eval/demo/auc"]
    succeed("evaluate", folder, "orl=demo:test", "--json", tmp_path / "scores.json")
    found = json.loads((tmp_path / "scores.json").read_text())["orl"]["accuracy"]
    assert found == pytest.approx(scores[-1], abs=0.005)
    assert "ETA" in (tmp_path / "log").read_text()


def has_logged(folder):
    return (folder / "metrics.jsonl").exists() and (folder / "metrics.jsonl").stat().st_size > 0


@pytest.mark.parametrize("name", ["SIGUSR1", "SIGINT"])
def test_a_signal_saves_the_step_and_ends_every_process_for_good(faces, tmp_path, name):
    folder = tmp_path / "run"
    overrides = settings(faces, folder, "data.workers=1", "train.max_steps=1000000")
    options = [*overrides, "checkpoint.every_steps=0"], tmp_path / "log", "--max-restarts=3"
    with torchrun(*options) as job:
        wait_until(lambda: has_logged(folder))
        processes = psutil.Process(job.pid).children(recursive=True)
        assert len(processes) >= 4
        if name == "SIGINT":  # To one rank alone, as W&B's Stop button sends it.
            psutil.Process(job.pid).children()[0].send_signal(signal.SIGINT)
        else:
            os.killpg(job.pid, signal.SIGUSR1)
        wait_until(lambda: all(map(is_gone, processes)), 60)
        assert job.wait(60) != 0
    (step,) = checkpoint_steps(folder)
    assert step >= metrics(folder)[-1]["step"]
    assert f"saved step {step:,}." in (tmp_path / "log").read_text()
    run([*overrides, f"train.stop_after_steps={step + 1}"])
    assert checkpoint_steps(folder) == [step, step + 1]


def test_torchrun_restarts_a_killed_worker_and_the_run_ends_the_same(ranks, faces, tmp_path):
    extra = ["train.max_steps=60", "checkpoint.every_steps=5", "head.sample_rate=0.6"]
    folder, log = tmp_path / "run", tmp_path / "log"
    with torchrun(settings(faces, folder, *extra), log, "--max-restarts=1") as job:
        wait_until(lambda: checkpoint_steps(folder))
        psutil.Process(job.pid).children()[-1].kill()
        assert job.wait(200) == 0, log.read_text()
    assert "Resuming from step" in log.read_text()
    ranks(2, run, settings(faces, tmp_path / "whole", *extra))
    whole = saved_tensors(checkpoint(tmp_path / "whole", 60))
    assert_identical(saved_tensors(checkpoint(folder, 60)), whole)


def test_an_error_on_one_rank_ends_the_job_and_is_shown_once(faces, tmp_path):
    overrides, log = settings(faces, tmp_path / "run"), tmp_path / "log"
    with torchrun(overrides, log, script="tests/jobs/failing_train.py") as job:
        assert job.wait(120) != 0
    assert log.read_text().count("a fault in step 3") == 1
    assert "Connection closed" not in log.read_text()


def test_a_missing_set_is_named_once_by_its_full_path(tmp_path):
    with torchrun(settings("no/such set", tmp_path / "run"), tmp_path / "log") as job:
        assert job.wait(120) != 0
    assert (tmp_path / "log").read_text().count(str(ROOT / "no" / "such set")) == 1
    assert not (tmp_path / "run").exists()


def test_sigkill_at_random_moments_changes_nothing(tmp_path):
    script = [
        sys.executable,
        ROOT / "scripts" / "checks" / "kill_and_resume.py",
        tmp_path,
        "--kills=3",
    ]
    result = subprocess.run(script, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "3 kills" in result.stdout
