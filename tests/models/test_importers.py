"""The digests and embeddings here were measured on EdgeFace's and CVLface's own networks."""

import argparse
import json
import os
import re

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from recognition import InputError, load_model
from recognition.backbones import build_backbone
from recognition.models.importers import import_weights
from tests.cli.commands import command, refusal, succeed
from tests.drawn_faces import settled_backbone, smooth_images
from tests.models.weights import (
    empty_state,
    layout_digest,
    ramp_image,
    save_without_values,
    weights_from_names,
)

TINY_MOBILE = {"name": "mobilefacenet", "blocks": [1, 1, 1, 1], "scale": 1, "image_size": 32}
TINY_IR = {"name": "ir", "blocks": [1, 1, 1, 1], "image_size": 16, "embedding_dim": 8}
IR_18 = {"name": "ir", "blocks": [2, 2, 2, 2]}
IR_SE_50 = {"name": "ir", "squeeze_excite": True}
IR_SE_152 = {**IR_SE_50, "blocks": [3, 8, 36, 3], "bottleneck": True}


def prefixed(prefix, weights):
    return {prefix + name: tensor for name, tensor in weights.items()}


@pytest.mark.parametrize(
    ("size", "ratio", "digest", "expected"),
    [
        ("xxs", 0, "670085669174", [0.002999, 0.190439, 0.530746, 1.140402]),
        ("xs", 0.6, "dff1f61dfa40", [-0.98097, -0.644799, -0.197372, -0.317126]),
        ("s", 0.5, "a1123415d1ca", [-1.667416, 0.913796, 0.045369, 1.280031]),
        ("base", 0, "50d7b5aa69a2", [-0.048517, -0.061066, -0.456655, -0.369476]),
    ],
)
@torch.no_grad()
def test_edgefaces_weights_give_its_embeddings(tmp_path, size, ratio, digest, expected):
    state = build_backbone("edgeface", size=size, rank_ratio=ratio).state_dict()
    assert layout_digest(state) == digest
    torch.save(prefixed("model.", weights_from_names(state)), tmp_path / "edgeface.pt")
    embedding = load_model(tmp_path / "edgeface.pt")(ramp_image())[0, :4]
    assert embedding.tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("spec", "digest"),
    [
        (IR_18, "8d491a3e9951"),
        ({**IR_18, "image_size": 224}, "4411f2fa05ca"),
        (IR_SE_50, "dd46b1917ff1"),
        ({"name": "ir", "blocks": [3, 13, 30, 3]}, "6d5f060c1cfe"),
        (IR_SE_152, "79c067f117ad"),
    ],
)
def test_the_ir_networks_have_their_makers_layouts_and_are_detected(tmp_path, spec, digest):
    state = empty_state(**spec)
    assert layout_digest(state) == digest
    path = save_without_values(prefixed("net.", state), tmp_path / "model.pt")
    assert import_weights(path).spec.items() >= spec.items()


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        (IR_18, [0.737244, -0.118288, 2.175527, -1.034745]),
        (IR_SE_50, [-0.394852, 2.239085, -0.724557, 0.981357]),
        (IR_SE_152, [-0.260557, 2.461071, 0.99872, 1.223365]),
    ],
)
@torch.no_grad()
def test_cvlfaces_weights_give_its_embeddings(tmp_path, spec, expected):
    path = tmp_path / "model.safetensors"
    save_file(prefixed("model.net.", weights_from_names(empty_state(**spec))), path)
    assert load_model(path)(ramp_image())[0, :4].tolist() == pytest.approx(expected, abs=2e-4)
    path.unlink()


@pytest.mark.parametrize(
    ("name", "depth", "hidden"), [("cvlface_vit_s", 12, 2560), ("cvlface_vit_b", 24, 1536)]
)
def test_cvlfaces_transformers_are_detected_without_a_mask_token(tmp_path, name, depth, hidden):
    state = empty_state(name=name)
    assert state["feature.0.weight"].shape == (512, 14 * 14 * 512)
    assert state[f"blocks.{depth - 1}.mlp.fc1.weight"].shape == (hidden, 512)
    saved = {key: tensor for key, tensor in state.items() if key != "mask_token"}
    stored = import_weights(save_without_values(prefixed("net.", saved), tmp_path / "model.pt"))
    assert stored.spec == {"name": name, "embedding_dim": 512, "image_size": 112}
    assert layout_digest(stored.weights) == layout_digest(state)


@torch.no_grad()
def test_adaface_gets_bgr_and_a_bare_ir_network_says_what_is_assumed(tmp_path, capsys):
    network, images = settled_backbone(TINY_IR), smooth_images(2, 16)
    lightning = prefixed("model.", network.state_dict()) | {"head.kernel": torch.zeros(8, 3)}
    torch.save({"epoch": 3, "state_dict": lightning}, tmp_path / "adaface.ckpt")
    assert torch.equal(load_model(tmp_path / "adaface.ckpt")(images), network(images.flip(1)))
    assert not capsys.readouterr().err

    torch.save(network.state_dict(), tmp_path / "bare.pt")
    assert torch.equal(load_model(tmp_path / "bare.pt")(images), network(images.flip(1)))
    assert capsys.readouterr().err.count("so it gets BGR from -1 to 1") == 1
    succeed("import", tmp_path / "bare.pt", tmp_path / "rgb", "--color-order", "rgb")
    assert torch.equal(load_model(tmp_path / "rgb")(images), network(images))
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    "wrap",
    [
        lambda own: prefixed("net.", own),
        lambda own: prefixed("module._orig_mod.backbone.", own),
        lambda own: {"state_dict": prefixed("model.", own) | {"head.kernel": torch.zeros(2, 3)}},
        lambda own: own | {"head.weight": torch.zeros(2, 3), "epoch": torch.tensor(3)},
        lambda own: {"model": own, "model_ema": {name: 2 * t for name, t in own.items()}},
        lambda own: {"args": argparse.Namespace(lr=0.1), "nets": [own, own]},
        lambda own: {"model": own, "optimizer": {"state": {0: {"exp_avg": torch.zeros(3)}}}},
    ],
)
@torch.no_grad()
def test_the_network_is_found_under_whatever_a_training_loop_left(tmp_path, wrap):
    network, images = settled_backbone(TINY_MOBILE, images=4), smooth_images(2, 32)
    torch.save(wrap(dict(network.state_dict())), tmp_path / "last.ckpt")
    assert torch.equal(load_model(tmp_path / "last.ckpt")(images), network(images))


def test_two_different_networks_in_one_file_are_refused(tmp_path):
    both = {
        name: settled_backbone(TINY_MOBILE, seed, 2).state_dict() for seed, name in enumerate("ab")
    }
    torch.save(both, tmp_path / "both.pt")
    with pytest.raises(InputError, match=r"2 different networks, under 'a\.' and 'b\.'"):
        load_model(tmp_path / "both.pt")


class MakesFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.makedirs, (str(self.path),)


@pytest.mark.parametrize("is_zip", [True, False])
def test_code_that_a_file_names_is_not_run(tmp_path, is_zip):
    weights = settled_backbone(TINY_MOBILE, images=2).state_dict()
    content = {"state_dict": weights, "hook": MakesFolder(tmp_path / "ran")}
    torch.save(content, tmp_path / "model.pt", _use_new_zipfile_serialization=is_zip)
    result = command("import", tmp_path / "model.pt", tmp_path / "imported")
    assert result.status == 0 or "never unpickled" in result.err
    assert not (tmp_path / "ran").exists()


@torch.no_grad()
def test_import_records_a_mean_and_a_deviation_in_pixel_levels(tmp_path):
    network, source = settled_backbone(TINY_MOBILE, images=4), tmp_path / "source.pt"
    torch.save(network.state_dict(), source)
    pixels = ["--color-order", "bgr", "--mean", 120, 110, 100, "--std", 58, 57, 56]
    succeed("import", source, tmp_path / "model", *pixels)
    images = smooth_images(2, 32)
    mean, std = torch.tensor([[120, 110, 100], [58, 57, 56]]).view(2, 3, 1, 1)
    expected = network((((images + 1) * 127.5 - mean) / std).flip(1))
    torch.testing.assert_close(load_model(tmp_path / "model")(images), expected, atol=1e-3, rtol=0)

    assert "Multiply" in refusal("import", source, tmp_path / "other", "--std", 0.2, 0.2, 0.2)
    assert "model" in refusal("import", source, tmp_path / "model")
    assert "Use --format onnx" in refusal("export", tmp_path / "model", "--out", tmp_path / "a.pt")


def test_published_models_reach_their_figures(shared, tmp_path):
    """On every tenth of the pairs, which takes a tenth of the time."""
    from recognition.data.pairs.bins import format_bin, read_bin

    images, pairs, same = read_bin(shared / "faces" / "lfw_unseen.bin")
    (tmp_path / "few.bin").write_bytes(format_bin(images, pairs[::10], same[::10]))
    imagenet = ["--mean", 123.675, 116.28, 103.53, "--std", 58.395, 57.12, 57.375]
    mobile = tmp_path / "mobile.onnx"
    succeed("import", shared / "models" / "mobilefacenet_imagenet.onnx", mobile, *imagenet)
    for model in (shared / "models" / "edgeface_xxs.pt", mobile):
        succeed("evaluate", model, tmp_path / "few.bin", "--no-flip", "--json", tmp_path / "r.json")
        assert json.loads((tmp_path / "r.json").read_text())["few"]["accuracy"] > 0.98


class OriginalBlock(nn.Module):
    """As face.evoLVe lays a block out."""

    def __init__(self, inputs, width, has_gate):
        super().__init__()
        self.shortcut_layer = nn.MaxPool2d(1, 2)
        if inputs != width:
            narrow = nn.Conv2d(inputs, width, 1, 2, bias=False)
            self.shortcut_layer = nn.Sequential(narrow, nn.BatchNorm2d(width))
        first = [nn.BatchNorm2d(inputs), nn.Conv2d(inputs, width, 3, 1, 1, bias=False)]
        second = [nn.PReLU(width), nn.Conv2d(width, width, 3, 2, 1, bias=False)]
        self.res_layer = nn.Sequential(*first, *second, nn.BatchNorm2d(width))
        if has_gate:
            squeeze, excite = (
                nn.Conv2d(*n, 1, bias=False) for n in [(width, width // 16), (width // 16, width)]
            )
            self.res_layer.append(nn.ModuleDict({"fc1": squeeze, "fc2": excite}))

    def forward(self, features):
        found = nn.Sequential(*list(self.res_layer)[:5])(features)
        for gate in list(self.res_layer)[5:]:
            found = found * gate.fc2(gate.fc1(found.mean((2, 3), keepdim=True)).relu()).sigmoid()
        return found + self.shortcut_layer(features)


@pytest.mark.parametrize("has_gate", [False, True])
@pytest.mark.parametrize(("prefix", "centers"), [("backbone.", "head.weight"), ("", "fc.weight")])
@torch.no_grad()
def test_the_original_ir_networks_give_their_embeddings(tmp_path, has_gate, prefix, centers):
    stem = nn.Conv2d(3, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.PReLU(64)
    blocks = [OriginalBlock(max(64, width // 2), width, has_gate) for width in (64, 128, 256, 512)]
    end = (
        nn.BatchNorm2d(512),
        nn.Dropout(),
        nn.Flatten(),
        nn.Linear(512 * 49, 16),
        nn.BatchNorm1d(16),
    )
    network = nn.Sequential()
    for name, layers in {"input_layer": stem, "body": blocks, "output_layer": end}.items():
        network.add_module(name, nn.Sequential(*layers))
    network.eval().load_state_dict(weights := weights_from_names(network.state_dict()))
    torch.save(prefixed(prefix, weights) | {centers: torch.ones(16, 30)}, path := tmp_path / "a.pt")
    assert import_weights(path).facts.pixels_are_assumed
    found = _as_stored(path)
    torch.testing.assert_close(found(ramp_image()), network(ramp_image()), rtol=1e-4, atol=1e-4)


def _as_stored(path):
    stored = import_weights(path)
    backbone = build_backbone(**stored.spec).eval()
    backbone.load_state_dict(stored.weights)
    return backbone


@pytest.mark.parametrize("centers", ["fc.weight", "parallel_fc.weight"])
@torch.no_grad()
def test_magface_gets_bgr_from_0_to_1(tmp_path, centers):
    plain = build_backbone("iresnet18", image_size=16, embedding_dim=8).eval()
    plain.load_state_dict(weights_from_names(plain.state_dict()))
    weights = prefixed("features.module.", plain.state_dict()) | {centers: torch.ones(8, 30)}
    torch.save({"epoch": 25, "arch": "iresnet18", "state_dict": weights}, tmp_path / "a.pth")
    images = torch.rand(2, 3, 16, 16) * 2 - 1
    expected = plain((images.flip(1) + 1) / 2)
    torch.testing.assert_close(
        load_model(tmp_path / "a.pth")(images), expected, rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("centers", ["weight", "partial_fc.weight", "ArcFace.W", "class_centers"])
def test_numpy_values_and_centres_may_lie_beside_the_network(tmp_path, is_zip, centers):
    weights = build_backbone(**TINY_IR).state_dict()
    content = {"state_dict": weights | {centers: torch.ones(30, 8)}, "accuracy": np.float64(0.99)}
    content |= {"losses": np.arange(3.0), "seen": {1, 2}, "arguments": argparse.Namespace(a=1)}
    torch.save(content, tmp_path / "a.pth.tar", _use_new_zipfile_serialization=is_zip)
    torch.testing.assert_close(import_weights(tmp_path / "a.pth.tar").weights, dict(weights))


def test_only_a_file_that_is_cut_short_is_called_damaged(tmp_path):
    weights = build_backbone(**TINY_IR).state_dict()
    torch.save(weights | {"body.0.extra.weight": torch.ones(3)}, tmp_path / "variant.pt")
    torch.save(weights, tmp_path / "protocol.pt", pickle_protocol=5)
    for name in ("variant.pt", "protocol.pt"):
        with pytest.raises(InputError, match="export it to ONNX") as error:
            load_model(tmp_path / name)
        assert not re.search("damaged|whole|Copy it", str(error.value).replace(str(tmp_path), ""))
    (tmp_path / "cut.pt").write_bytes((tmp_path / "variant.pt").read_bytes()[:5000])
    with pytest.raises(InputError, match="cut short or damaged"):
        load_model(tmp_path / "cut.pt")
