"""The counts, digests and embeddings here were measured on arcface_torch's own networks."""

import json
from fractions import Fraction

import pytest
import torch

from recognition.errors import InputError
from recognition.models import load_model, open_model
from recognition.models.export import export_arcface_torch
from recognition.models.importers import import_weights
from tests.drawn_faces import smooth_images, write_model
from tests.models.weights import (
    empty_state,
    layout_digest,
    ramp_image,
    save_without_values,
    weights_from_names,
)

LARGE_MOBILE = {"name": "mobilefacenet", "scale": 4, "blocks": [2, 8, 12, 4]}
LAYOUTS = [
    ({"name": "iresnet18"}, "3ac8d57ca5ed"),
    ({"name": "iresnet34"}, "44e99b42f4ae"),
    ({"name": "iresnet50"}, "63237e98c1af"),
    ({"name": "iresnet100"}, "b1f0c638b1df"),
    ({"name": "iresnet200"}, "b99fe9371acc"),
    ({"name": "mobilefacenet"}, "d2c0985af334"),
    (LARGE_MOBILE, "75fe22b5768a"),
    ({"name": "vit_t"}, "796fb765dd4f"),
    ({"name": "vit_s"}, "e554996adcc5"),
    ({"name": "vit_b"}, "307104915f62"),
    ({"name": "vit_l"}, "52d5be2eee55"),
]
EMBEDDINGS = {
    "iresnet18": [0.592854, 0.11932, 0.550617, 1.259284],
    "mobilefacenet": [-0.491172, -0.050403, 0.748743, -0.159508],
    "vit_t": [-0.184367, 0.494402, -0.10588, 0.725403],
}


@pytest.mark.parametrize(("spec", "digest"), LAYOUTS)
def test_names_and_shapes_are_theirs_and_the_architecture_is_detected(tmp_path, spec, digest):
    state = empty_state(**spec)
    assert layout_digest(state) == digest
    detected = import_weights(save_without_values(state, tmp_path / "model.pt")).spec
    assert detected.items() >= {**spec, "embedding_dim": 512}.items()


@pytest.mark.parametrize("name", EMBEDDINGS)
@torch.no_grad()
def test_their_weights_give_their_embeddings(tmp_path, name):
    torch.save(weights_from_names(empty_state(name=name, embedding_dim=4)), tmp_path / "model.pt")
    embedding = load_model(tmp_path / "model.pt")(ramp_image())[0]
    assert embedding.tolist() == pytest.approx(EMBEDDINGS[name], abs=2e-5)


@torch.no_grad()
def test_an_export_is_a_plain_state_dict_that_carries_the_description(tmp_path):
    spec = {"name": "mobilefacenet", "blocks": [1, 1, 1, 1], "scale": 1, "embedding_dim": 16}
    folder = write_model(tmp_path / "ours", spec, images=4)
    export_arcface_torch(open_model(folder), tmp_path / "model.pt")
    state = torch.load(tmp_path / "model.pt", weights_only=True)
    assert layout_digest(state) == layout_digest(empty_state(**spec))
    assert json.loads(state._metadata["recognition"]["description"])["input"]["size"] == 112

    # As it is in their checkpoints, and from a network that DDP wrapped.
    wrapped = {f"module.{name}": tensor for name, tensor in state.items() if tensor.ndim}
    torch.save({"epoch": 3, "state_dict_backbone": wrapped}, tmp_path / "checkpoint_gpu_0.pt")
    images = smooth_images(2, 112)
    for path in (tmp_path, tmp_path / "checkpoint_gpu_0.pt"):
        assert torch.equal(load_model(path)(images), load_model(folder)(images))


def test_a_backbone_that_they_lack_is_not_exported(tmp_path):
    with pytest.raises(InputError, match="arcface_torch has no small"):
        export_arcface_torch(open_model(write_model(tmp_path / "ours")), tmp_path / "model.pt")
    assert [path.name for path in tmp_path.iterdir()] == ["ours"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"weight": Fraction(1, 2)}, "never unpickled"),
        ([1, 2], "is not a state dict"),
        (
            {"weight": torch.zeros(1)},
            r"unknown network.*'weight' \(1,\).*EdgeFace.*AdaFace.*iresnet",
        ),
    ],
)
def test_other_pickles_are_refused(tmp_path, content, message):
    torch.save(content, tmp_path / "model.pt")
    with pytest.raises(InputError, match=message):
        load_model(tmp_path / "model.pt")


def test_a_missing_tensor_is_named(tmp_path):
    state = empty_state(name="iresnet18")
    del state["layer2.1.bn2.running_var"]
    with pytest.raises(InputError, match=r"lacks layer2\.1\.bn2\.running_var"):
        load_model(save_without_values(state, tmp_path / "model.pt"))


@pytest.mark.parametrize("size", [64, 96, 128, 224])
@pytest.mark.parametrize("name", ["iresnet18", "mobilefacenet", "vit_t"])
def test_the_image_size_is_read_off_the_weights(tmp_path, name, size):
    path = save_without_values(empty_state(name=name, image_size=size), tmp_path / "model.pt")
    assert import_weights(path).spec["image_size"] == size
