import json
import multiprocessing
import os
import shutil
import signal
import struct
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from recognition import CenterSGD, PartialFC, load_model
from recognition.data import TrainingBatches
from recognition.jobs.composition import compose_config
from recognition.jobs.job import run_job as train
from recognition.runs.checkpoints import Checkpoints
from recognition.runs.console import Console
from recognition.runs.logs import Log
from recognition.runs.wandb import Tracker, resolve_mode
from recognition.training.step import stopwatch
from recognition.training.step.trainer import Trainer
from tests.ranks import in_another_process
from tests.training.runs import metrics, run, settings


def records_in(path):
    """A .wandb file is a LevelDB log: 32 KiB blocks of fragments, each with a 7-byte header."""
    data, at, whole = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        whole += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def history_in(path):
    rows = [record.history.item for record in records_in(path) if record.HasField("history")]
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row}
        for row in rows
    ]


def test_offline_wandb_runs_hold_every_metric_and_no_key(faces, unseen, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "5ec2e7" * 6 + "abcd")
    overrides = settings(faces, tmp_path, "wandb.mode=offline", f"eval.sets=[{unseen}]")
    run([*overrides, "train.stop_after_steps=5"])
    run(overrides)
    files = list(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    runs = [record.run for file in files for record in records_in(file) if record.HasField("run")]
    assert len({own.run_id for own in runs}) == 2
    assert {own.run_group for own in runs} == {tmp_path.name}

    history = sorted((row for file in files for row in history_in(file)), key=lambda r: r["_step"])
    lines = metrics(tmp_path)
    assert [row["_step"] for row in history] == [line.pop("step") for line in lines]
    for row, line in zip(history, lines, strict=True):
        assert {key: row[key] for key in line} == pytest.approx(line)
    wanted = "loss lr accuracy target_cosine embedding_norm samples_per_second"
    assert {f"train/{key}" for key in wanted.split()} | {"eval/unseen/accuracy"} <= set(lines[-1])

    assert any(key.startswith("eval/unseen/roc") for key in history[-1])
    assert not any("hardest_pairs" in key for key in history[-1])
    for path in tmp_path.rglob("*"):
        assert not path.is_file() or b"5ec2e75ec2e7" not in path.read_bytes(), path


@pytest.fixture
def takes(monkeypatch):
    """Makes a function take so many seconds, by a clock that otherwise stands still."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", clock)

    def takes(seconds, owner, name):
        def slow(*arguments, function=getattr(owner, name), **options):  # noqa: B008
            clock.now += seconds
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, slow)

    return takes


def test_time_goes_to_the_part_that_spent_it(faces, tmp_path, takes):
    takes(1, TrainingBatches, "_load")
    takes(2, Trainer, "embed")
    takes(4, Trainer, "_unscale_and_clip")
    takes(8, PartialFC, "forward")
    takes(17, CenterSGD, "_update")
    takes(100, Checkpoints, "save")
    run(settings(faces, tmp_path, "checkpoint.every_steps=1"))
    for line in metrics(tmp_path):
        shares = [line[f"train/time_share_{part}"] for part in ("data", "backbone", "head")]
        assert shares == pytest.approx([1 / 32, 6 / 32, 25 / 32])
        assert line["train/samples_per_second"] == pytest.approx(16 / 32)


class Idle:
    def before_step(self, run): ...

    def on_step(self, run): ...

    def on_verified(self, run): ...


def test_the_speed_counts_the_users_callbacks_and_the_average(faces, tmp_path, takes):
    takes(1, TrainingBatches, "_load")
    takes(2, Idle, "before_step")
    takes(5, Idle, "on_step")
    takes(8, torch, "_foreach_sub")
    takes(100, Idle, "on_verified")
    own = f"callbacks.idle.type={__name__}.Idle"
    run(
        settings(
            faces, tmp_path, own, "train.average=0.9", "train.max_steps=6", "log.every_steps=2"
        )
    )
    lines = [line for line in metrics(tmp_path) if "train/loss" in line]
    assert len(lines) == 3
    for line in lines[1:]:  # What follows a step counts toward the next one.
        shares = [line[f"train/time_share_{part}"] for part in ("data", "callbacks", "backbone")]
        assert shares == pytest.approx([1 / 16, 7 / 16, 8 / 16])
        assert line["train/samples_per_second"] == pytest.approx(16 / 16)


@pytest.mark.parametrize("broken", ["init", "log"])
def test_a_failing_client_does_not_stop_training(faces, tmp_path, capsys, broken):
    client = mock.Mock()
    client.init.return_value.step = 0
    (client.init if broken == "init" else client.init.return_value.log).side_effect = OSError("!")
    with mock.patch.object(wandb, "init", client.init):
        run(settings(faces, tmp_path, "wandb.mode=offline"))
    assert (tmp_path / "model").is_dir()
    assert capsys.readouterr().err.count("training goes on") == 1


def attempts(folder):
    """Each offline file's run, summary, exit code and kinds of record, the oldest first."""
    found = []
    for file in sorted(folder.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime):
        records = list(records_in(file))
        of = {record.WhichOneof("record_type"): record for record in records}
        updates = [item for record in records for item in record.summary.update]
        found.append(
            SimpleNamespace(
                run=of["run"].run,
                summary={own.key: json.loads(own.value_json) for own in updates if own.key},
                exit_code=of["exit"].exit.exit_code,
                is_preempted="preempting" in of,
                models=[own.artifact for own in records if own.artifact.type == "model"],
                history=history_in(file),
                files=file.parent / "files",
            )
        )
    return found


@pytest.fixture
def service(monkeypatch):
    """Online runs go to the real client's offline files. `steps` is what a server would have."""
    state, init = SimpleNamespace(steps={}, modes=[]), wandb.init

    def offline_init(*, mode, resume=None, **options):
        state.modes.append(mode)
        started = init(mode="offline", **options)
        return mock.Mock(wraps=started, step=state.steps.get(started.id, 0), url="offline")

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setattr(wandb, "init", offline_init)
    return state


@in_another_process
def test_a_preempted_run_says_so_and_its_end_has_the_best_figures_and_the_model(
    faces, unseen, tmp_path, monkeypatch
):
    monkeypatch.setenv("WANDB_RUN_GROUP", "mine")
    monkeypatch.setenv("WANDB_RUN_ID", "given")
    extra = [f"eval.sets=[{unseen}]", "eval.every_steps=4", "wandb.log_model=true"]
    config = compose_config(settings(faces, tmp_path, "wandb.mode=offline", *extra))
    step = Trainer.launch

    def signalled_step(trainer, *arguments):
        if trainer.steps_done == 8:
            os.kill(os.getpid(), signal.SIGTERM)
        return step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "launch", signalled_step)
    assert [train(config), train(config)] == [143, 0]
    first, second = attempts(tmp_path)
    assert (first.is_preempted, first.exit_code, first.models) == (True, 143, [])
    assert (second.is_preempted, second.exit_code) == (False, 0)
    assert first.run.run_group == second.run.run_group == "mine"
    assert first.run.run_id == "given" != second.run.run_id

    best_step = int((tmp_path / "best").resolve().name[5:])
    (line,) = (own for own in metrics(tmp_path) if own["step"] == best_step)
    expected = {f"best/{key}": own for key, own in line.items() if not key.startswith("train/")}
    parameters = sum(own.numel() for own in load_model(tmp_path).parameters())
    expected |= {"data/images": 92, "data/identities": 23, "model/parameters": parameters}
    assert {key: second.summary[key] for key in expected} == pytest.approx(expected)

    (model,) = second.models
    sent = {own.path: Path(own.local_path) for own in model.manifest.contents}
    assert sent.keys() == {path.name for path in (tmp_path / "model").iterdir()}
    for name, path in sent.items():
        assert path.is_relative_to(tmp_path / "wandb")
        assert path.read_bytes() == (tmp_path / "model" / name).read_bytes()

    last = second.history[-1]
    table = json.loads((second.files / last["eval/unseen/roc_curve_table.path"]).read_text())
    assert table["columns"] == ["log10 FAR", "TAR"]
    assert dict(table["data"])[-1] == metrics(tmp_path)[-1]["eval/unseen/tar_at_far_1e-1"]


def test_online_a_resumed_run_goes_on_and_a_restarted_one_is_new(tmp_path, service, monkeypatch):
    def attempt(first_step, **ending):
        tracker = Tracker(tmp_path, {}, mode="online", first_step=first_step)
        for step in (2, 4):
            tracker.log(step, {"train/loss": 1.0}, {}, {})
        tracker.close(failed=False, patience_seconds=60, **ending)
        last = attempts(tmp_path)[-1]
        for folder in tmp_path.glob("wandb/offline-run-*"):
            shutil.rmtree(folder)
        service.steps[last.run.run_id] = 3
        return last, [row["_step"] for row in last.history]

    first, _ = attempt(0, stop_signal=signal.SIGINT)
    assert (first.is_preempted, first.exit_code) == (False, 130)
    resumed, steps = attempt(2)
    assert (resumed.run.run_id, steps) == (first.run.run_id, [4])
    restarted, steps = attempt(0)
    assert (restarted.run.run_id != first.run.run_id, steps) == (True, [2, 4])
    # A sweep has queued a run again, on a machine without its checkpoints.
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_RUN_ID", first.run.run_id)
    queued, steps = attempt(0)
    assert (queued.run.run_id != first.run.run_id, steps) == (True, [2, 4])


def test_an_agents_runs_reach_the_sweep_even_with_settings_drawn_twice(
    faces, tmp_path, service, monkeypatch
):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    for run_id in ("one", "two"):
        monkeypatch.setenv("WANDB_RUN_ID", run_id)
        run(settings(faces, tmp_path, "wandb.mode=null", "train.max_steps=4"))
    assert service.modes == ["online", "online"]
    for found, run_id in zip(attempts(tmp_path), ("one", "two"), strict=True):
        assert (found.run.sweep_id, found.run.run_id, found.models) == ("sweep", run_id, [])
        losses = [[row["train/loss"] for row in own] for own in (found.history, metrics(tmp_path))]
        assert losses[0] == losses[1]


def test_wandb_is_online_only_when_asked(monkeypatch):
    assert resolve_mode(None) == "offline"
    monkeypatch.setenv("WANDB_API_KEY", "key")
    assert (resolve_mode(None), resolve_mode("disabled")) == ("online", "disabled")
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert resolve_mode(None) == "offline"


def test_tensorboard_has_each_scalar_once_across_a_kill(faces, tmp_path):
    from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

    command = settings(faces, tmp_path, "log.tensorboard=true", "checkpoint.every_steps=4")
    write = Log.write

    def die_after_step_6(log, step, *more):
        write(log, step, *more)
        if step == 6:
            log._board.writer.flush()
            os.kill(os.getpid(), signal.SIGKILL)

    with mock.patch.object(Log, "write", die_after_step_6):
        job = multiprocessing.get_context("fork").Process(
            target=run, args=([*command, "checkpoint.background=false"],)
        )
        job.start()
    job.join(120)
    assert (job.exitcode, metrics(tmp_path)[-1]["step"]) == (-signal.SIGKILL, 6)
    run(command)
    found = [
        (event.step, value.tag, value.simple_value)
        for file in (tmp_path / "tensorboard").iterdir()
        for event in LegacyEventFileLoader(str(file)).Load()
        for value in event.summary.value
    ]
    assert found == [
        (line["step"], key, pytest.approx(value))
        for line in metrics(tmp_path)
        for key, value in line.items()
        if key != "step"
    ]


def test_a_trace_names_the_parts_of_a_chosen_step(faces, tmp_path):
    run(settings(faces, tmp_path, "log.profile_steps=[2]", "train.max_steps=3"))
    (trace,) = (tmp_path / "profile").iterdir()
    assert trace.name == "step-2-rank-0.json"
    names = {event["name"] for event in json.loads(trace.read_text())["traceEvents"]}
    assert names >= {"data", "backbone", "head", "backbone update", "head update"}


def test_a_line_without_a_loss_says_that_its_steps_were_skipped(caplog):
    caplog.set_level("INFO", "recognition")
    console = Console(0, 10)
    console.show(2, {"train/lr": 0.1, "train/skipped_steps": 2})
    console.show(4, {"train/loss": 1.0, "train/lr": 0.1, "train/skipped_steps": 0})
    skipping, healthy = caplog.messages
    assert "2 step(s) skipped" in skipping
    assert "skipped" not in healthy
