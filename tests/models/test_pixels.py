"""A model that does not say which pixels it wants is given the right ones."""

import pytest
from torch import nn

from recognition import InputError, Recognizer, load_model
from recognition.backbones import Pixels
from recognition.data import open_dataset
from recognition.models import open_model
from recognition.models.pixels import CONVENTIONS, LEVELS
from tests.cli.commands import refusal
from tests.drawn_faces import write_people
from tests.models.weights import exported, wanting
from tests.training.runs import run

IMAGENET = Pixels(mean=(123.675, 116.28, 103.53), std=(58.395, 57.12, 57.375))


@pytest.mark.parametrize("pixels", [CONVENTIONS[n] for n in (0, 3, 4, 9)], ids=str)
def test_a_real_model_shows_which_pixels_it_wants(shared, tmp_path, pixels):
    source = shared / "models" / "mobilefacenet_imagenet.onnx"
    model = open_model(wanting(pixels, source, IMAGENET, tmp_path / "m.onnx"))
    assert model.network.pixels.std == pixels.std  # Drawn portraits settle the range.
    assert str(model.tried_on(open_dataset(shared / "faces" / "lfw_train")).network.pixels) == str(
        pixels
    )


def test_fine_tuning_keeps_the_pixels_and_the_doubt(shared, tmp_path):
    source, faces = (
        shared / "models" / "mobilefacenet_imagenet.onnx",
        shared / "faces" / "masked" / "bare",
    )
    model = wanting(LEVELS, source, IMAGENET, tmp_path / "m.onnx")
    command = [
        *("experiment=harden", f"init_from={model}", f"data.root={faces}", "wandb.mode=disabled"),
        *("train.max_steps=2", "train.batch_size=4", f"output_dir={tmp_path}/run"),
    ]
    run([*command, "train.stop_after_steps=1"])
    run(command)
    for path in (tmp_path / "run", tmp_path / "run" / "model" / "model.onnx"):
        trained = open_model(path)
        assert (str(trained.network.pixels), trained.facts.pixels_are_assumed) == (
            str(LEVELS),
            True,
        )


def test_a_gallery_that_was_made_under_the_first_guess_still_opens(shared):
    model = open_model(shared / "models" / "mobilefacenet_imagenet.onnx")
    earlier = f"{model.digest().partition(',')[0]}, {Pixels()}"
    assert model.digest() != earlier == model.as_in(earlier).digest()


def test_a_model_that_takes_everybody_for_one_person_is_refused(tmp_path):
    network = nn.Sequential(nn.Conv2d(3, 4, 10, 10), nn.Flatten())
    nn.init.constant_(network[0].bias, 1e5)
    model, faces = (
        exported(tmp_path / "m.onnx", network),
        write_people(tmp_path / "faces", range(12), range(3)),
    )
    for line in (
        ["compare", model, faces / "p000/0.png", faces / "p001/0.png", "--aligned"],
        ["evaluate", model, faces],
        ["export", model, "--bundle", tmp_path / "app"],
        ["import", model, tmp_path / "imported.onnx", "--calibrate", faces],
    ):
        assert "nearly the same embedding" in refusal(*line)
    for opener in (load_model, Recognizer):
        with pytest.raises(InputError, match="nearly the same embedding"):
            opener(model)
