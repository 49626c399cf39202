"""Callbacks, samplers, optimizers and terms of the user's own."""

import json
import shutil
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st

import recognition
from recognition import InputError, PartialFC
from recognition.config import as_yaml, flattened
from recognition.data.loading.batch_samplers import PeopleAndImages
from recognition.jobs.composition import Composer, compose_config
from recognition.runs.results import read_run
from recognition.training.batches import build_batches, build_dataset
from recognition.training.build import build_trainer
from recognition.training.step.trainer import StopRequest
from tests.training import plugins
from tests.training.runs import (
    assert_identical,
    checkpoint,
    checkpoint_steps,
    metrics,
    refusal,
    run,
    saved_tensors,
    settings,
    untimed,
)

OWN, CPU = "tests.training.plugins", torch.device("cpu")
DIARY = [f"callbacks.diary.type={OWN}.Diary", "checkpoint.best_metric=mine/loss"]
SEAMS = {
    "callback": DIARY,
    "people and images": ["data.images_per_identity=4"],
    "sampler": [f"data.sampler.type={OWN}.Backwards", "data.sampler.stride=3", "data.workers=1"],
    "negatives": [
        "head.sample_rate=0.9",
        "head.sampler.type=examples.hard_negatives.HardNegatives",
    ],
    "term": [f"loss.type={OWN}.Memory", "train.accumulate=2"],
    "NAdam": ["optimizer.type=torch.optim.NAdam", "optimizer.lr=1e-3", "optimizer.eps=1e-6"],
    "counting": [f"optimizer.type={OWN}.Counting", "optimizer.depth=3"],
    "rates": ["optimizer=muon", "optimizer.lr_factors={stem:0.1,batchnorm:2}"],
}


@pytest.mark.parametrize("seam", SEAMS)
def test_it_resumes_exactly_and_on_another_number_of_ranks(ranks, faces, unseen, tmp_path, seam):
    extra = [*SEAMS[seam], f"eval.sets=[{unseen}]", "eval.every_steps=2", "train.max_steps=7"]
    whole, stopped = (settings(faces, tmp_path / name, *extra) for name in ("whole", "stopped"))
    ranks(2, run, whole)
    for step in (3, 4):
        ranks(2, run, [*stopped, f"train.stop_after_steps={step}"])
    shutil.copytree(tmp_path / "stopped", tmp_path / "alone", symlinks=True)
    ranks(2, run, stopped)
    found, expected = (
        saved_tensors(checkpoint(tmp_path / name, 7)) for name in ("stopped", "whole")
    )
    assert_identical(found, expected)
    assert untimed(metrics(tmp_path / "stopped")) == untimed(metrics(tmp_path / "whole"))
    run(settings(faces, tmp_path / "alone", *extra))
    assert (tmp_path / "alone" / "model").is_dir()


def test_one_ranks_figure_chooses_best_and_its_stop_stops_all(ranks, faces, tmp_path):
    overrides = settings(faces, tmp_path, *DIARY, "callbacks.diary.stop_at=7")
    ranks(2, run, overrides)
    assert (checkpoint_steps(tmp_path)[-1], (tmp_path / "model").exists()) == (7, False)
    assert [line["mine/loss"] for line in metrics(tmp_path)] == [16, 9, 4, 1, 0, 1, 4]
    ranks(2, run, overrides)
    assert (tmp_path / "best").resolve() == checkpoint(tmp_path, 5)
    assert (read_run(tmp_path).best.step, read_run(tmp_path).best.value) == (5, 0)
    run(settings(faces, tmp_path / "up", *DIARY, "checkpoint.best_direction=max"))
    assert read_run(tmp_path / "up").best.step == 12


def test_a_best_step_that_was_saved_after_its_verification_is_not_verified_again(
    faces, unseen, tmp_path
):
    extra = [*DIARY, f"eval.sets=[{unseen}]", "eval.every_steps=5", "checkpoint.every_steps=0"]
    run(settings(faces, tmp_path, *extra))
    expected = untimed(metrics(tmp_path))
    for folder in (tmp_path / "model", checkpoint(tmp_path, 12)):
        shutil.rmtree(folder)
    assert (checkpoint(tmp_path, 5) / "thresholds.json").is_file()
    run(settings(faces, tmp_path, *extra))
    assert untimed(metrics(tmp_path)) == expected


def test_fit_trains_what_the_command_does(faces, tmp_path):
    class Last(recognition.Callback):
        def on_end(self, run):
            run.log({"mine/people": run.dataset.num_classes})

    diary = plugins.Diary()
    folder = recognition.fit(*settings(faces, tmp_path / "fit"), callbacks=[diary, Last()])
    run(settings(faces, tmp_path / "command"))
    assert (folder, diary.steps) == (tmp_path / "fit", list(range(1, 13)))
    assert metrics(folder)[-1] == {"step": 12, "mine/people": 23}
    weights = [recognition.load_model(tmp_path / name).state_dict() for name in ("fit", "command")]
    assert_identical(*weights)


class Misspelt:
    def on_steps(self, run): ...


class Forgetful(recognition.Callback):
    def state_dict(self):
        return {"count": 1}


class Pickled(plugins.Diary):
    def state_dict(self):
        return {"object": object()}


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (Misspelt(), "has on_steps, which nothing calls"),
        (Forgetful(), "no load_state_dict"),
        (Pickled(), "holds a object"),
        (plugins.Diary, r"Give an object: Diary\(\)"),
    ],
)
def test_a_faulty_callback_is_refused_before_the_first_step(faces, tmp_path, callback, message):
    with pytest.raises(InputError, match=message):
        recognition.fit(*settings(faces, tmp_path), callbacks=[callback])
    assert not checkpoint_steps(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (f"data.sampler.type={OWN}.Restless", "two different batches"),
        (f"data.sampler.type={OWN}.Counting", "must take labels"),
        ("data.sampler.stride=2", "set data.sampler.type"),
        ("data.images_per_identity=5", "must be a multiple"),
        ("data.images_per_identity=2 data.balance=1", "both choose the batches"),
        (f"head.sampler.type={OWN}.Slow", "head.sample_rate below 1"),
        ("optimizer.type=torch.optim.LBFGS", "closure"),
        ("optimizer.type=torch.optim.RMSprop optimizer.alfa=1", "optimizer.alfa is not a setting"),
        ("optimizer.lr_factors.nowhere=1", "names no layer"),
        ("checkpoint.best_metric=mine/loss", "checkpoint.best_metric is"),
    ],
)
def test_faulty_settings(faces, tmp_path, overrides, message):
    assert message in refusal(settings(faces, tmp_path, *overrides.split()))


def test_another_sampler_is_another_run(faces, tmp_path):
    run(settings(faces, tmp_path, *SEAMS["sampler"], "train.stop_after_steps=1"))
    for other in ([], [*SEAMS["sampler"], "data.sampler.stride=2"], SEAMS["people and images"]):
        assert "data.sampler" in refusal(settings(faces, tmp_path, *other))


@hypothesis_settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 7), min_size=3, max_size=12), st.integers(1, 5), st.integers(0, 9))
def test_batches_of_people_with_images(sizes, per_person, seed):
    labels = np.random.default_rng(seed).permutation(np.repeat(range(len(sizes)), sizes))
    sampler, in_round = PeopleAndImages(labels, 3 * per_person, seed, per_person), []
    for step in range(len(sizes) // 3):
        for images in sampler(step).reshape(3, per_person):
            (person,) = set(labels[images])
            counts = Counter(images.tolist()).values()
            assert len(counts) == min(per_person, sizes[person])
            assert max(counts) - min(counts) <= 1
            in_round.append(person)
    assert len(set(in_round)) == len(in_round)


def test_chosen_negatives_come_after_the_batchs_own_and_before_random_ones():
    head = PartialFC(
        4, 40, sample_rate=0.2, sampler=lambda _: torch.tensor([30, 99, 1, 30, 31, -1])
    )
    _, outputs = head(torch.randn(3, 4), torch.tensor([1, 2, 2]), return_outputs=True)
    assert len(set(outputs.classes.tolist())) == 8
    assert {1, 2, 30, 31} <= set(outputs.classes.tolist())
    head.sampler = lambda _: torch.arange(39, 0, -1)
    _, outputs = head(torch.randn(3, 4), torch.tensor([1, 2, 2]), return_outputs=True)
    assert outputs.classes.tolist() == [1, 2, *range(34, 40)]


def first_update(faces, *overrides):
    config = compose_config(settings(faces, "unused", "optimizer.weight_decay=0", *overrides))
    dataset = build_dataset(config.data, 32)
    trainer = build_trainer(config, dataset, CPU)
    before = {name: own.detach().clone() for name, own in trainer.backbone.named_parameters()}
    with closing(build_batches(config, dataset, CPU).starting_at(0)) as batches:
        trainer.step(next(batches), StopRequest())
    return {name: own.detach() - before[name] for name, own in trainer.backbone.named_parameters()}


@pytest.mark.parametrize(
    "optimizer", ["optimizer=sgd", "optimizer=muon", "optimizer.type=torch.optim.SGD"]
)
def test_a_factor_scales_its_layers_update_and_the_narrower_pattern_wins(faces, optimizer):
    plain = first_update(faces, optimizer.replace(".type=torch.optim.SGD", "=sgd"))
    first = next(iter(plain))
    found = first_update(
        faces, optimizer, "optimizer.lr_factors={*:0.5}", f"optimizer.lr_factors.{first}=3"
    )
    expected = {name: update * (3 if name == first else 0.5) for name, update in plain.items()}
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


def test_an_optimizer_that_knows_no_skipping_skips_a_step_that_is_not_finite(faces, tmp_path):
    spoil = [f"callbacks.a.type={OWN}.Corrupt", "callbacks.a.step=3", "callbacks.a.rank=0"]
    run(settings(faces, tmp_path, *SEAMS["NAdam"], *spoil, "callbacks.a.how=void"))
    tensors = saved_tensors(checkpoint(tmp_path, 12))
    assert {float(own) for name, own in tensors.items() if name.endswith("/step")} == {11}


@pytest.mark.parametrize("how", ["config-name", "config-dir", "dump"])
def test_a_value_means_the_same_in_a_file_and_in_the_command(tmp_path, how):
    values = {
        "optimizer": {
            "type": "torch.optim.RMSprop",
            "alpha": 0.5,
            "lr": 0.3,
            "lr_factors": {"a.0": 2},
        },
        "backbone": {"dropout": 0.2},
        "callbacks": {"a": {"type": "a.B", "c": 1}},
        "head": {"sample_rate": 0.5, "sampler": {"type": "a.B"}},
    }
    typed = compose_config([f"{key}={value}" for key, value in flattened(values).items()])
    (file := tmp_path / "experiment" / "mine.yaml").parent.mkdir()
    file.write_text(
        as_yaml(typed) if how == "dump" else f"# @package _global_\n{json.dumps(values)}"
    )
    if how == "config-dir":
        found = compose_config(["experiment=mine"], tmp_path)
    else:
        found = Composer.find(str(file), None).single_run([])[0]
    assert found == typed
    for key in ("optimizer.lr", "backbone.dropout", "backbone.width", "backbone.name"):
        assert found.states(key) == typed.states(key)
    with pytest.raises(AttributeError):
        found.train.epochs = 1
