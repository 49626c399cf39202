import json
import struct
from types import SimpleNamespace
from unittest import mock

import pytest
import wandb
from PIL import Image
from wandb.proto.wandb_internal_pb2 import Record

from recognition import CenterSGD, PartialFC
from recognition.data import TrainingBatches
from recognition.training.checkpoint.store import Checkpoints
from recognition.training.logs.wandb import Tracker, resolve_mode
from recognition.training.step import stopwatch
from recognition.training.step.trainer import Trainer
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


def test_time_goes_to_the_part_that_spent_it(faces, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(stopwatch, "time", clock)

    def takes(seconds, owner, name):
        def slow(*arguments, function=getattr(owner, name), **options):  # noqa: B008
            clock.now += seconds
            return function(*arguments, **options)

        monkeypatch.setattr(owner, name, slow)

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


@pytest.mark.parametrize("broken", ["init", "log"])
def test_a_failing_client_does_not_stop_training(faces, tmp_path, capsys, broken):
    client = mock.Mock()
    client.init.return_value.step = 0
    (client.init if broken == "init" else client.init.return_value.log).side_effect = OSError("!")
    with mock.patch.object(wandb, "init", client.init):
        run(settings(faces, tmp_path, "wandb.mode=offline"))
    assert (tmp_path / "model").is_dir()
    assert capsys.readouterr().err.count("training goes on") == 1


def test_online_a_resumed_run_keeps_its_id_and_skips_steps_already_sent(tmp_path):
    with mock.patch.object(wandb, "init") as init:
        for next_step in (0, 3):
            init.return_value.step = next_step
            tracker = Tracker(tmp_path, {}, mode="online")
            for step in (2, 4):
                tracker.log(step, {"train/loss": 1.0}, {"plot": Image.new("RGB", (4, 4))})
            tracker.close(failed=False, patience_seconds=60)
    first, second = (call.kwargs["id"] for call in init.call_args_list)
    assert first == second
    assert [call.kwargs["step"] for call in init.return_value.log.call_args_list] == [2, 4, 4]


def test_wandb_is_online_only_when_asked(monkeypatch):
    assert resolve_mode(None) == "offline"
    monkeypatch.setenv("WANDB_API_KEY", "key")
    assert (resolve_mode(None), resolve_mode("disabled")) == ("online", "disabled")
    monkeypatch.setenv("WANDB_MODE", "offline")
    assert resolve_mode(None) == "offline"
