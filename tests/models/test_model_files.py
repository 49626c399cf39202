import json
import shutil

import pytest
import torch

from recognition.errors import InputError
from recognition.models import (
    Facts,
    Threshold,
    find_model_folder,
    load_model,
    open_model,
    save_model,
)
from tests.drawn_faces import TINY, settled_backbone, smooth_images, write_model


def edit_description(folder, change):
    description = json.loads((folder / "model.json").read_text())
    change(description)
    (folder / "model.json").write_text(json.dumps(description))


@pytest.mark.parametrize(
    "spec",
    [
        TINY,
        {"name": "vit_t", "image_size": 32, "mask_ratio": 0.2},
        {"name": "timm", "model": "test_resnet", "image_size": 32},
    ],
)
def test_a_saved_model_gives_the_same_embeddings(tmp_path, spec):
    backbone = settled_backbone(spec, images=4)
    save_model(tmp_path, backbone, spec)
    state = torch.get_rng_state()
    model = load_model(tmp_path)
    assert torch.equal(state, torch.get_rng_state())
    assert (model.training, model.image_size) == (False, 32)
    assert torch.equal(model(smooth_images(2, 32)), backbone(smooth_images(2, 32)))


def test_a_model_of_format_1_still_loads(fixtures):
    images = torch.linspace(-1, 1, 3 * 16 * 16).view(1, 3, 16, 16)
    expected = json.loads((fixtures / "models" / "expected.json").read_text())
    for name in ("version_1", "version_1.onnx"):
        embedding = load_model(fixtures / "models" / name)(images)[0]
        assert embedding.tolist() == pytest.approx(expected, abs=1e-4)


def test_equal_weights_give_equal_bytes_in_any_memory_layout(tmp_path):
    first = write_model(tmp_path / "first")
    backbone = settled_backbone(TINY).to(memory_format=torch.channels_last)
    save_model(tmp_path, backbone, {**TINY, "activation_checkpointing": True})
    for name in ("model.json", "model.safetensors"):
        assert (first / name).read_bytes() == (tmp_path / name).read_bytes()


def test_the_description_says_how_to_prepare_an_image(tmp_path):
    described = json.loads((write_model(tmp_path) / "model.json").read_text())["input"]
    assert (described["color_order"], described["size"]) == ("RGB", 32)
    assert described["mean"] == described["std"] == [127.5] * 3
    left_eye = [38.2946 * 32 / 112, 51.6963 * 32 / 112]
    assert described["alignment_template"][0] == pytest.approx(left_eye, abs=1e-4)


def test_a_run_stands_for_its_final_model_or_else_its_newest_checkpoint(tmp_path):
    assert find_model_folder(tmp_path) is None
    write_model(tmp_path / "checkpoints" / "step-99999999")
    newest = write_model(tmp_path / "checkpoints" / "step-100000000")
    write_model(tmp_path / "checkpoints" / ".partial-0a-step-200000000")
    assert find_model_folder(tmp_path) == find_model_folder(newest / "model.json") == newest
    final = write_model(tmp_path / "model")
    assert find_model_folder(tmp_path) == final


def test_loading_never_asks_timm_for_weights(tmp_path, monkeypatch):
    import timm

    write_model(tmp_path, {"name": "timm", "model": "test_resnet", "image_size": 32}, images=2)
    edit_description(tmp_path, lambda saved: saved["backbone"].update(pretrained=True))
    asked, create = [], timm.create_model
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, pretrained, **rest: asked.append(pretrained) or create(name, **rest),
    )
    load_model(tmp_path)
    assert set(asked) == {False}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda saved: saved.update(format_version=2), "format version 2"),
        (lambda saved: saved.pop("backbone"), "does not hold a model's description"),
        (lambda saved: saved["backbone"].update(_target_="builtins.print"), "not a setting"),
        (lambda saved: saved["backbone"].update(width=256), r"shape \(4, 3, 3, 3\), not \(256,"),
        (lambda saved: saved["input"].update(color_order="BGR"), "color_order must be RGB"),
    ],
)
def test_an_altered_description_is_refused(tmp_path, change, message):
    edit_description(write_model(tmp_path), change)
    with pytest.raises(InputError, match=message):
        load_model(tmp_path)


def test_damaged_and_missing_files_are_named(tmp_path):
    folder = write_model(tmp_path / "model")
    weights = folder / "model.safetensors"
    shutil.copy(weights, tmp_path / "alone.safetensors")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    (tmp_path / "empty").mkdir()
    for name in ("text.pt", "text.onnx"):
        (tmp_path / name).write_text("not a model")
    for name, message in {
        "model": "model.safetensors is damaged",
        "alone.safetensors": "no model.json beside it",
        "empty": "holds no model",
        "absent": "does not exist",
        "text.pt": "cannot be read as a state dict",
        "text.onnx": "onnxruntime cannot open",
    }.items():
        with pytest.raises(InputError, match=message):
            load_model(tmp_path / name)


def test_stored_thresholds_and_an_imported_onnx_file_of_format_1_still_open(fixtures):
    model = open_model(fixtures / "models" / "version_1_imported.onnx")
    assert model.facts == Facts((Threshold(0.01, 0.25, 0.9, "pairs", True),), "mit")
    images = torch.tensor([-1.0, 0.0, 1.0]).view(1, 3, 1, 1).expand(1, 3, 8, 8)
    assert model.network(images)[0].tolist() == pytest.approx([1, 0, -1])  # It was told BGR.
