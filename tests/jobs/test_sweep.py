import json
import logging
import os
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from omegaconf import OmegaConf

from recognition.jobs.composition import Composer
from recognition.jobs.endings import keeping_signal_handlers
from recognition.jobs.sweep import _direction, run_sweep
from recognition.train import main
from recognition.training.step.trainer import Trainer
from tests.cli.commands import succeed
from tests.ranks import in_another_process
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
    wait_until,
)

GRID = ["optimizer=sgd,lamb", "seed=0,1"]
JOBS = [f"optimizer-{name}_seed-{seed}" for name in ("sgd", "lamb") for seed in (0, 1)]


@pytest.fixture(autouse=True)
def _own_logging(monkeypatch):
    """Hydra's launchers set up logging for the whole process."""
    root = logging.getLogger()
    monkeypatch.setattr(root, "handlers", [])
    monkeypatch.setattr(root, "level", root.level)


def returned(overrides, processes=1):
    (jobs,) = run_sweep(Composer.find(None, None), overrides, processes)
    return {Path(job.hydra_cfg.hydra.runtime.output_dir).name: job.return_value for job in jobs}


@pytest.mark.parametrize("launcher", ["basic", "joblib"])
def test_a_killed_sweep_resumes_and_is_listed(faces, tmp_path, capsys, launcher):
    slow = "margin.type=tests.jobs.slow_margin.SlowArcFace"
    extra = [slow, "train.max_steps=6", "checkpoint.every_steps=1"]
    folder, log = tmp_path / "sweep", tmp_path / "log"
    overrides = ["-m", *settings(faces, folder, *extra), *GRID, f"hydra/launcher={launcher}"]
    side_by_side, in_turn = ([f"hydra.launcher.n_jobs={n}"] * (launcher != "basic") for n in (2, 1))
    with log.open("w") as output:
        sweeper = subprocess.Popen(
            [sys.executable, ROOT / "train.py", *overrides, *side_by_side],
            stdout=output,
            stderr=output,
            env=os.environ | {"SECONDS_A_STEP": "0.5"},
        )
    try:
        wait_until(lambda: sweeper.poll() is not None or checkpoint_steps(folder / JOBS[0]))
        assert sweeper.poll() is None, log.read_text()
        workers = psutil.Process(sweeper.pid).children()
    finally:
        sweeper.kill()
        sweeper.wait()
    wait_until(lambda: all(map(is_gone, workers)), 60)
    assert "unfinished" in succeed("runs", folder)
    assert main([*overrides, *in_turn]) == 0
    assert "Resuming from step" in capsys.readouterr().out
    rows = [line.split() for line in succeed("runs", folder).splitlines()[3:]]
    assert [row[0] for row in rows if "finished" in row] == sorted(JOBS)
    run(settings(faces, tmp_path / "whole", *extra))
    found, expected = (checkpoint(run, 6) for run in (folder / JOBS[0], tmp_path / "whole"))
    assert_identical(saved_tensors(found), saved_tensors(expected))


def test_jobs_return_their_best_figure_and_are_found_again(faces, unseen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    scoring = [f"eval.sets=[{unseen}]", "eval.every_steps=2", "train.max_steps=6"]
    overrides = settings(faces, "null", *scoring, "checkpoint.best_metric=eval/unseen/eer")
    first = returned([*overrides, "seed=0,1"])
    (folder,) = tmp_path.glob("runs/*")
    for name, value in first.items():
        assert value == min(line["eval/unseen/eer"] for line in metrics(folder / name)[1:])
    monkeypatch.setattr(Trainer, "launch", None)
    assert returned(["hydra.sweeper.max_batch_size=2", *overrides, "seed=1,0"]) == first


def test_paths_are_swept_and_a_failing_job_spares_the_others(faces, tmp_path, capsys):
    overrides = settings(f"no/such größe,{faces}", tmp_path, "train.max_steps=1")
    with pytest.raises(SystemExit) as failure:
        main([*overrides, "hydra.mode=MULTIRUN"])
    assert failure.value.code == 1
    assert capsys.readouterr().err.count("no/such größe does not exist") == 1
    assert len(list(tmp_path.glob("data.root-*/model"))) == 1


@in_another_process
def test_a_signal_ends_the_whole_sweep(faces, tmp_path, monkeypatch):
    step = Trainer.launch
    monkeypatch.setattr(
        Trainer, "launch", lambda *given: os.kill(os.getpid(), signal.SIGTERM) or step(*given)
    )
    with pytest.raises(SystemExit) as stop:
        main(["-m", *settings(faces, tmp_path), "seed=0,1"])
    assert stop.value.code == 143
    assert [checkpoint_steps(tmp_path / f"seed-{seed}") for seed in (0, 1)] == [[1], []]


@in_another_process
def test_submitits_warning_saves_and_then_reaches_submitit(faces, tmp_path, monkeypatch):
    step, found = Trainer.launch, []
    monkeypatch.setattr(
        Trainer, "launch", lambda *given: signal.raise_signal(signal.SIGUSR2) or step(*given)
    )
    with keeping_signal_handlers():
        signal.signal(signal.SIGUSR2, lambda *_: found.append(checkpoint_steps(tmp_path / "job")))
        with pytest.raises(SystemExit):
            main(["-m", *settings(faces, tmp_path)])
    assert found == [[1]]


def test_a_job_runs_on_several_processes_in_both_ways(ranks, faces, unseen, tmp_path):
    extra = ["train.max_steps=3", f"eval.sets=[{unseen}]"]
    first, second = ranks(2, returned, [*settings(faces, tmp_path / "a", *extra), "seed=0,1"])
    assert first == second
    launched = returned([*settings(faces, tmp_path / "b", *extra), "seed=range(1,2)"], processes=2)
    assert launched == {"seed-1": first["seed-1"]}
    found, expected = (checkpoint(tmp_path / name / "seed-1", 3) for name in "ab")
    assert json.loads((found / "manifest.json").read_text())["ranks"] == 2
    assert_identical(saved_tensors(found), saved_tensors(expected))


@pytest.mark.parametrize(("metric", "way"), [(None, "maximize"), ("eval/a/eer", "minimize")])
def test_a_searching_sweeper_is_told_which_way_is_better(metric, way):
    optuna = {"sweeper": {"direction": "minimize"}}
    saving = {"best_metric": metric, "best_direction": None}
    common = OmegaConf.create({"hydra": optuna, "checkpoint": saving})
    assert _direction(common, frozenset()) == [f"hydra.sweeper.direction={way}"]
    assert not _direction(common, frozenset(["hydra.sweeper.direction"]))
