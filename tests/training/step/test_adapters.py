import subprocess
import sys

import pytest
import torch

from recognition import load_model
from recognition.jobs.composition import compose_config
from recognition.training.batches import build_dataset
from recognition.training.build import build_trainer
from recognition.training.step.adapters import without_adapters
from tests.drawn_faces import smooth_images
from tests.training.runs import (
    assert_identical,
    checkpoint,
    refusal,
    run,
    saved_tensors,
    settings,
)

LORA = ["adapter=lora", "adapter.rank=2"]


def changed(start, end):
    start, end = (load_model(path).state_dict() for path in (start, end))
    assert start.keys() == end.keys()
    return {name: end[name] - own for name, own in start.items() if not own.equal(end[name])}


def test_frozen_layers_and_batch_norms_keep_weights_and_statistics(ranks, faces, trained, tmp_path):
    frozen = "train.frozen=[stem,'blocks.*.first',batchnorm]"
    extra = [f"init_from={trained}", frozen, "train.freeze_backbone_steps=1"]
    ranks(2, run, settings(faces, tmp_path, *extra))
    assert changed(trained, tmp_path).keys() == {
        *("blocks.0.second.0.weight", "blocks.0.shortcut.1.0.weight", "projection.weight")
    }


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["train.frozen=[steam]"], "'steam', which names no layer"),
        (["train.frozen=['*']"], "leaves nothing"),
        (["adapter=lora"], "Set init_from"),
    ],
)
def test_what_cannot_train_is_refused(faces, tmp_path, extra, message):
    assert message in refusal(settings(faces, tmp_path, *extra))


def test_lora_resumes_exactly_and_saves_a_plain_model_with_low_rank_changes(
    ranks, faces, unseen, trained, tmp_path
):
    extra = ["experiment=finetune", f"init_from={trained}", f"teacher.data={unseen}", *LORA]
    whole, resumed = (settings(faces, tmp_path / name, *extra) for name in ("whole", "resumed"))
    ranks(2, run, whole)
    ranks(2, run, [*resumed, "train.stop_after_steps=5"])
    ranks(2, run, resumed)
    found, expected = (checkpoint(tmp_path / name, 12) for name in ("resumed", "whole"))
    assert_identical(saved_tensors(found), saved_tensors(expected))

    changes = changed(trained, tmp_path / "resumed")
    assert len(changes) == 5
    for change in changes.values():
        assert 1 <= torch.linalg.matrix_rank(change.flatten(1), rtol=1e-3) <= 2
    assert not changed(found, tmp_path / "resumed")
    load = (
        "import sys, recognition; sys.modules['peft'] = None; recognition.load_model(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", load, tmp_path / "resumed"], check=True)


@torch.no_grad()
def test_merging_keeps_the_embeddings(faces, trained, tmp_path):
    config = compose_config(settings(faces, tmp_path, f"init_from={trained}", *LORA))
    backbone = build_trainer(config, build_dataset(config.data, 32), torch.device("cpu")).backbone
    images = smooth_images(4, 32)
    torch.testing.assert_close(backbone.eval()(images), load_model(trained)(images))
    for weight in backbone.parameters():
        weight += weight.requires_grad * 0.02 * torch.randn_like(weight)
    assert not torch.allclose(backbone(images), load_model(trained)(images), atol=0.01)
    merged = without_adapters(backbone)(images)
    torch.testing.assert_close(merged, backbone(images), atol=1e-4, rtol=1e-4)
