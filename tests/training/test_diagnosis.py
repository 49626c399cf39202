"""What a run says when it is slow or sick."""

import contextlib
import io
import json
import warnings
from contextlib import closing
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import recognition
from recognition.errors import SlowPathWarning
from recognition.jobs.composition import compose_config
from recognition.training.batches import build_batches, build_dataset
from recognition.training.callbacks.incidents import Incidents
from recognition.training.callbacks.progress import Progress
from recognition.training.callbacks.ranks import RankWatch
from recognition.training.callbacks.slow_loaders import LoaderWatch
from recognition.training.callbacks.stalls import StallWatch
from tests.training.runs import metrics, run, settings


def warnings_of(overrides):
    with contextlib.redirect_stderr(printed := io.StringIO()):
        run(overrides)
    return printed.getvalue()


def plugin(name, **arguments):
    keys = {"type": f"tests.training.plugins.{name}", **arguments}
    return [f"callbacks.own.{key}={value}" for key, value in keys.items()]


@pytest.mark.parametrize(
    ("part", "name", "rank"),
    [("data", "data loader", 2), ("backbone", "backbone", 1), ("callbacks", "callback code", 0)],
)
def test_a_slow_rank_is_named_once_with_its_part(ranks, faces, tmp_path, part, name, rank):
    slow = plugin("Slow", part=part, rank=rank, seconds=0.15)
    overrides = settings(faces, tmp_path, *slow, "train.max_steps=30", "log.every_steps=10")
    printed = ranks(3, warnings_of, overrides)[0]
    assert printed.count("is steadily slower") == 1
    assert f"Rank {rank} on " in printed
    assert f"Its {name} takes" in printed
    last = metrics(tmp_path)[-1]
    assert last["train/slowest_rank"] == rank
    assert (
        last["train/time_share_waiting"]
        > last[f"train/time_share_{part}"]
        > last["train/time_share_head"]
    )


def test_loaders_that_are_all_slow_are_named_once(faces, tmp_path, monkeypatch):
    monkeypatch.setattr("recognition.training.callbacks.slow_loaders.PATIENCE_SECONDS", 0.5)
    slow = plugin("Slow", part="data", rank=0, seconds=0.15)
    assert warnings_of(settings(faces, tmp_path, *slow)).count("waiting for images") == 1


@pytest.mark.parametrize(
    ("shares", "warns"),
    [
        ([(0.1, 0), (0.6, 0), (0.6, 0)], True),
        ([(0.9, 0), (0.6, 0), (0.1, 0)], False),  # a slow start
        ([(0.6, 0), (0.6, 0), (0.1, 0), (0.6, 0)], False),  # pauses that pass
        ([(0.45, 0.45)] * 9, False),  # one slow rank of two
    ],
)
def test_only_a_lasting_wait_of_all_ranks_is_blamed_on_the_loaders(caplog, shares, warns):
    watch = LoaderWatch(batch_size=100)
    for line, (data, waiting) in enumerate(shares, 1):  # Each line covers ten seconds.
        values = {"train/time_share_data": data, "train/time_share_waiting": waiting}
        values["train/samples_per_second"] = 100
        watch.on_step(SimpleNamespace(step=10 * line, line=SimpleNamespace(values=values)))
    assert ("spends 60% of its time waiting" in caplog.text) == warns
    assert len(caplog.records) == warns


class FallsBack(recognition.Callback):
    def on_step(self, run):
        if run.rank == 1:
            warnings.warn("The fast path is shut.", SlowPathWarning, stacklevel=1)


@pytest.mark.filterwarnings("default")
def test_any_ranks_fallback_is_said_once(ranks, faces, tmp_path):
    overrides = settings(faces, tmp_path, f"callbacks.a.type={__name__}.FallsBack")
    first, second = ranks(2, warnings_of, overrides)
    assert (first.count("On rank 1 ("), first.count("is shut"), second) == (1, 1, "")


@pytest.mark.parametrize(
    ("how", "kind", "term"), [("void", "skipped", "backbone"), ("flip", "spike", "head")]
)
def test_a_corrupt_batch_is_recorded_once_with_its_rank_and_images(
    ranks, faces, tmp_path, how, kind, term
):
    corrupt = plugin("Corrupt", step=50, rank=1, how=how)
    overrides = settings(
        faces, tmp_path, *corrupt, "train.max_steps=60", "checkpoint.every_steps=45"
    )
    printed = ranks(2, warnings_of, [*overrides, "train.stop_after_steps=55"])[0]
    assert printed.count("Step 50: ") == 1
    for file in (tmp_path / "checkpoints" / "step-00000055").iterdir():
        file.unlink()
    ranks(2, run, overrides)
    (incident,) = map(json.loads, (tmp_path / "incidents.jsonl").read_text().splitlines())
    assert [incident[key] for key in ("step", "kind", "rank", "term")] == [50, kind, 1, term]
    config = compose_config(overrides)
    dataset = build_dataset(config.data, 32)
    with closing(build_batches(config, dataset, torch.device("cpu")).starting_at(49)) as batches:
        of_rank_1 = next(batches).indices[8:].tolist()
    assert set(incident["images"]) == set(map(dataset.image_name, of_rank_1))


def test_a_healthy_run_says_nothing(ranks, faces, tmp_path):
    assert ranks(2, warnings_of, settings(faces, tmp_path, "train.max_steps=100")) == ["", ""]
    assert not (tmp_path / "incidents.jsonl").exists()


class Operators(TorchDispatchMode):
    """A collective is one, and so is any read of a device's tensor."""

    def __init__(self):
        super().__init__()
        self.steps, self.step = set(), None

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        self.steps.add(self.step)
        return operator(*arguments, **(options or {}))


def steps_on_which_watchers_use_tensors(overrides):
    operators = Operators()

    def observed(on_step):
        def tell(watcher, run):
            operators.step = run.step
            with operators:
                on_step(watcher, run)

        return tell

    with contextlib.ExitStack() as stack:
        for watcher in (Progress, RankWatch, Incidents, StallWatch):
            stack.enter_context(mock.patch.object(watcher, "on_step", observed(watcher.on_step)))
        run(overrides)
    return operators.steps


def test_watching_costs_no_collective_on_steps_that_log_nothing(ranks, faces, tmp_path):
    overrides = settings(faces, tmp_path, "train.max_steps=24", "log.every_steps=12")
    assert ranks(2, steps_on_which_watchers_use_tensors, overrides) == [{12, 24}] * 2


@pytest.mark.parametrize(
    ("stretches", "advice"),
    [
        ([(30, 0.4, 0.3), (25, 0.5, 0.4), (22, 0.3, 0.8)], "margin.straight_through=true"),
        ([(30, 0.4, 0.3), (25, 0.5, 0.4), (35, 0.1, 0.2)], "Lower optimizer.lr"),
        ([(40, 0.001, 0.0)] * 8, "optimizer.lr ten times"),
        ([(40 - n, 0.001, 0.0) for n in range(8)], None),
        ([(2, 0.99, 0.8)] * 8, None),
    ],
)
def test_a_stall_names_the_likely_setting(caplog, stretches, advice):
    watch = StallWatch(compose_config(["margin.straight_through=false"]))
    trainer = SimpleNamespace(schedule=SimpleNamespace(warmup_steps=0))
    view = SimpleNamespace(
        state=SimpleNamespace(trainer=trainer),
        dataset=SimpleNamespace(num_classes=9),
        total_steps=9000,
    )
    for step in range(50 * len(stretches)):
        values = dict(
            zip(("loss", "accuracy", "target_cosine"), stretches[step // 50], strict=True)
        )
        view.step, view.results = step + 1, [SimpleNamespace(step=step + 1, values=values)]
        watch.on_step(view)
    assert [advice in message for message in caplog.messages] == ([True] if advice else [])
