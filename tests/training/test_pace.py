import math

import pytest
import torch

from recognition import load_model
from recognition.jobs.composition import compose_config
from recognition.runs.folder import NO_PARENT
from recognition.training.batches import build_dataset
from recognition.training.build import build_schedule, build_trainer
from recognition.training.pace import muon_rates
from tests.training.runs import (
    ROOT,
    checkpoint,
    checkpoint_steps,
    metrics,
    refusal,
    run,
    saved_tensors,
    settings,
)

TUNING = {"finetune", "harden", "distill"}
RECIPES = sorted({path.stem for path in (ROOT / "configs/experiment").iterdir()} - TUNING)


def schedule_of(*overrides, images=1_000_000):
    config = compose_config(list(overrides))
    return build_schedule(config.schedule, config.train, images, NO_PARENT, config.pace)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_recipe_takes_a_fifth_of_its_steps_with_sgd_and_else_two_fifths(recipe):
    plain, fast = (schedule_of(f"experiment={recipe}", f"pace={p}") for p in ("plain", "fast"))
    fifths = 1 if compose_config([f"experiment={recipe}"]).optimizer.name == "sgd" else 2
    assert fast.total_steps == math.ceil(plain.total_steps * fifths / 5)
    factors = [fast(round(share * fast.total_steps)) for share in (0, 0.25, 0.5, 0.75, 1)]
    assert factors == pytest.approx([0, 1, 1, 0.5, 0], abs=0.07)


def test_a_stated_share_counts_with_any_optimizer():
    overrides = ["pace=fast", "pace.share=0.1", "optimizer=adamw", "train.batch_size=1000"]
    assert schedule_of(*overrides, "train.epochs=10").total_steps == 1000


def test_a_longer_run_is_gentler_and_forgets_over_the_same_share():
    pace = compose_config(["pace=fast"]).pace
    short, long = muon_rates(pace, 1000), muon_rates(pace, 100_000)
    assert long["lr"] == pytest.approx(short["lr"] / 10)
    assert math.prod(long.values()) == pytest.approx(math.prod(short.values()) / 100)


@pytest.mark.parametrize("optimizer", ["sgd", "adamw", "lamb", "muon"])
def test_each_parameter_is_trained_once_and_a_skipped_step_changes_none(faces, tmp_path, optimizer):
    config = compose_config(settings(faces, tmp_path, "pace=fast", f"optimizer={optimizer}"))
    trainer = build_trainer(config, build_dataset(config.data, 32), torch.device("cpu"))
    weights = [weight for weight in trainer.backbone.parameters() if weight.requires_grad]
    grouped = [weight for group in trainer.optimizer.param_groups for weight in group["params"]]
    assert sorted(map(id, grouped)) == sorted(map(id, weights))
    assert trainer.center_optimizer.defaults["lr"] == 4 * config.optimizer.lr
    for gradient, is_skipped in ((math.nan, True), (1.0, False)):
        before = [weight.detach().clone() for weight in weights]
        for weight in weights:
            weight.grad = gradient * torch.randn_like(weight)
        trainer.optimizer.found_inf = torch.tensor(float(is_skipped))
        trainer.optimizer.step()
        assert set(map(torch.equal, weights, before)) == {is_skipped}
        assert all(weight.isfinite().all() for weight in weights)


def test_it_learns_says_what_it_does_and_leaves_the_same_network(faces, tmp_path, capsys):
    length = ["train.max_steps=null", "train.epochs=40"]
    run(settings(faces, tmp_path / "fast", "pace=fast", *length))
    assert "pace=fast trains for 8 epochs" in "".join(capsys.readouterr())
    lines = metrics(tmp_path / "fast")
    assert lines[-1]["step"] == 46
    assert lines[-1]["train/loss"] < 0.7 * lines[0]["train/loss"]
    run(settings(faces, tmp_path / "plain", "train.max_steps=1"))
    fast, plain = (load_model(tmp_path / name).state_dict() for name in ("fast", "plain"))
    assert {key: fast[key].shape for key in fast} == {key: plain[key].shape for key in plain}


def test_it_resumes_on_other_ranks_and_continues_only_as_itself(ranks, faces, tmp_path):
    first = settings(faces, tmp_path / "first", "pace=fast")
    ranks(2, run, [*first, "train.stop_after_steps=4"])
    assert any("velocity" in key for key in saved_tensors(checkpoint(tmp_path / "first", 4)))
    ranks(3, run, first)
    longer = [f"continue_from={tmp_path / 'first'}", "train.max_steps=16"]
    assert "pace.name" in refusal(settings(faces, tmp_path / "plain", *longer))
    run(settings(faces, tmp_path / "longer", "pace=fast", *longer))
    assert checkpoint_steps(tmp_path / "longer")[-1] == 16


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["pace=fast", "init_from=model.pt"], "from scratch"),
        (["pace=fast", "optimizer.type=torch.optim.Adam"], "optimizer.type"),
        (["pace.share=0.5"], "need pace=fast"),
        (["pace=fast", "pace.share=2"], "pace.share"),
    ],
)
def test_what_it_cannot_do_is_refused(faces, tmp_path, overrides, words):
    assert words in refusal(settings(faces, tmp_path / "run", *overrides))
