from unittest import mock

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

from recognition import load_model
from recognition.data import normalize_images
from recognition.models import open_model
from recognition.runs.results import read_run
from recognition.training.step.trainer import Trainer
from tests.training.runs import (
    assert_identical,
    checkpoint,
    metrics,
    run,
    saved_tensors,
    settings,
    untimed,
)


def test_it_is_pytorchs_average_with_batch_norm_measured_anew(faces, tmp_path):
    def mix(mean, weight, count):
        decay = min(0.4, int(count) / (9 + int(count)))
        return decay * mean + (1 - decay) * weight

    reference, images, launch = [], [], Trainer.launch

    def watch(trainer, batch, *more):
        if not reference:
            reference.append(AveragedModel(trainer.backbone, avg_fn=mix))
            reference[0].update_parameters(trainer.backbone)
        images.append(normalize_images(batch.on(trainer.device).images))
        launch(trainer, batch, *more)
        reference[0].update_parameters(trainer.backbone)

    with mock.patch.object(Trainer, "launch", watch):
        run(settings(faces, tmp_path, "train.average=0.4", "train.max_steps=20"))
    expected = reference[0].module
    for layer in expected.modules():
        if isinstance(layer, nn.Dropout):
            layer.p = 0
    update_bn(images, expected)
    found = load_model(tmp_path / "average").state_dict()
    for name, tensor in expected.state_dict().items():
        if tensor.is_floating_point():
            torch.testing.assert_close(found[name], tensor, rtol=1e-3, atol=1e-5)


def test_it_changes_no_raw_weight_and_resumes_exactly(ranks, faces, unseen, tmp_path):
    common = ["train.max_steps=4", f"eval.sets=[{unseen}]", "eval.every_steps=3"]
    plain, whole, stopped = (tmp_path / name for name in ("plain", "whole", "stopped"))
    ranks(2, run, settings(faces, plain, *common))
    for folder, stop in ((whole, 4), (stopped, 2), (stopped, 4)):
        extra = ["train.average=0.9", f"train.stop_after_steps={stop}"]
        ranks(2, run, settings(faces, folder, *common, *extra))
    for one, other in (
        (whole / "model", plain / "model"),
        (whole / "average", stopped / "average"),
    ):
        assert_identical(load_model(one).state_dict(), load_model(other).state_dict())
    assert untimed(metrics(stopped)) == untimed(metrics(whole))
    assert "eval/unseen/average/accuracy" in metrics(whole)[-1]


@pytest.mark.parametrize(("last", "best"), [(0.7, "step-00000002/average"), (0.9, "step-00000004")])
def test_it_can_become_best(faces, unseen, tmp_path, capsys, last, best):
    extra = [f"eval.sets=[{unseen}]", "eval.every_steps=2", "train.max_steps=4"]
    scores = [
        {f"eval/unseen/{key}": score for key in ("accuracy", "accuracy_std", "auc")}
        for score in (0.5, 0.6, 0.8, last, 0.7)
    ]
    folder = tmp_path / "average"  # A run may have this name too.
    with mock.patch("recognition.training.verification._values", side_effect=scores):
        run(settings(faces, folder, *extra, "train.average=0.9", "checkpoint.keep=1"))
    assert (folder / "best").resolve() == folder / "checkpoints" / best
    assert read_run(folder).best.value == max(0.8, last)
    model = open_model(folder / "best")
    assert model.facts.thresholds
    name, weight = next(model.network.named_parameters())
    saved = saved_tensors(checkpoint(folder, read_run(folder).best.step))
    assert_identical(weight, saved[f"average/{name}" if "average" in best else name])
    run(settings(faces, tmp_path / "tuned", f"init_from={folder}/best", "train.max_steps=1"))
    assert "23 of 23 identities keep their centres" in capsys.readouterr().out
