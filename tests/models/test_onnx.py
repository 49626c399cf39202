import json

import numpy as np
import pytest
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from recognition.data import open_images, open_pair_set
from recognition.errors import InputError
from recognition.models import export, load_model, open_model, save_model
from recognition.models.onnx.int8 import sample_faces
from recognition.models.onnx.runtime import import_onnx, import_onnxruntime
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import (
    TINY,
    naive_features,
    settled_backbone,
    smooth_images,
    unit,
    write_model,
    write_people,
)


@pytest.mark.parametrize(
    "spec",
    [
        {"name": "iresnet18"},
        {"name": "mobilefacenet", "blocks": [1, 1, 1, 1]},
        {"name": "vit_t", "mask_ratio": 0.1},
        {"name": "small"},
        {"name": "shallow"},
        {"name": "timm", "model": "test_resnet"},
        {"name": "ir", "blocks": [1, 1, 1, 1], "squeeze_excite": True, "color_order": "BGR"},
        {"name": "edgeface", "rank_ratio": 0.5},
    ],
    ids=lambda spec: spec["name"],
)
@torch.no_grad()
def test_onnxruntime_gives_our_embeddings_at_any_batch(tmp_path, spec):
    import onnx

    folder = write_model(tmp_path / "model", {**spec, "image_size": 32}, images=8)
    out = tmp_path / "model.onnx"
    report = export.export_onnx(open_model(folder), out)
    assert sorted(tmp_path.iterdir()) == [folder, out]
    session = import_onnxruntime().InferenceSession(out, providers=["CPUExecutionProvider"])
    model = load_model(folder)
    for batch in (1, 2, 7):
        images = smooth_images(batch, 32, seed=batch)
        theirs, ours = session.run(None, {"images": images.numpy()})[0], model(images).numpy()
        assert (unit(theirs) * unit(ours)).sum(axis=1).min() > 0.9999
    assert unit(ours)[0] @ unit(ours)[1] < 0.99
    described = json.loads(session.get_modelmeta().custom_metadata_map["recognition"])
    assert described["input"] == json.loads((folder / "model.json").read_text())["input"]
    assert b"site-packages" not in out.read_bytes()
    # InsightFace would take such names for a normalisation inside the graph.
    assert not any(node.name.startswith(("Sub", "Mul")) for node in onnx.load(out).graph.node)
    # With gradients, PyTorch's attention takes the path that its counter knows.
    with (
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        model(smooth_images(1, 32))
    assert 2 * report.multiply_adds == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_a_file_that_disagrees_with_pytorch_is_not_written(tmp_path, monkeypatch):
    graph_of, other = export.graph_of, settled_backbone(TINY, seed=1)
    monkeypatch.setattr(export, "graph_of", lambda _: graph_of(other))
    out = tmp_path / "model.onnx"
    out.write_text("the earlier export")
    with pytest.raises(InputError, match="was not written"):
        export.export_onnx(open_model(write_model(tmp_path / "model")), out)
    assert out.read_text() == "the earlier export"


def test_a_diverged_model_is_not_exported(tmp_path):
    backbone = settled_backbone(TINY)
    backbone.norm.running_var[0] = torch.nan
    save_model(tmp_path, backbone, TINY)
    with pytest.raises(InputError, match=r"norm\.running_var is not finite"):
        export.export_onnx(open_model(tmp_path), tmp_path / "model.onnx")


def test_int8_is_smaller_and_close_and_says_what_it_costs(tmp_path, monkeypatch):
    # At this size a map is 9 wide, so that a pooling window overhangs it.
    model = write_model(tmp_path / "model", {**TINY, "width": 32, "image_size": 36})
    faces = write_people(tmp_path / "faces", range(16), range(2))
    fp32, int8 = tmp_path / "fp32.onnx", tmp_path / "int8.onnx"
    succeed("export", model, "--out", fp32, "--calibrate", faces)
    monkeypatch.setattr(export, "latencies", lambda _: [1.0, 1.5])
    printed = succeed("export", fp32, "--out", int8, "--int8", faces)
    assert int8.stat().st_size < fp32.stat().st_size / 3
    images = smooth_images(8, 36)
    cosines = torch.cosine_similarity(load_model(int8)(images), load_model(model)(images))
    assert 0.997 < cosines.min() < 1 - 1e-6
    for words in ("parameters", "MFLOPs", "latency", "Cosine of int8", "takes 1.50 times as long"):
        assert words in printed
    assert open_model(fp32).facts.thresholds
    assert not open_model(int8).facts.thresholds
    assert "thresholds do not hold for int8" in printed
    assert "quantised already" in refusal(
        "export", int8, "--out", tmp_path / "a.onnx", "--int8", faces
    )
    # Two products of 8-bit activations and such weights fit in the 16 bits that AVX2 sums them in.
    weights = [own for own in import_onnx().load(int8).graph.initializer if own.data_type == 3]
    assert (
        2
        * 255
        * max(abs(import_onnx().numpy_helper.to_array(w).astype(int)).max() for w in weights)
        < 2**15
    )


def test_int8_that_has_moved_too_far_is_not_written(tmp_path, monkeypatch):
    other = export.graph_of(settled_backbone(TINY, seed=1))
    monkeypatch.setattr(export, "quantized_graphs", lambda *_: [other])
    faces, out = write_people(tmp_path / "faces", range(4), range(2)), tmp_path / "int8.onnx"
    assert "mean cosine" in refusal(
        "export", write_model(tmp_path / "m"), "--out", out, "--int8", faces
    )
    assert not out.exists()


def test_a_published_model_stays_close_in_int8(shared, tmp_path):
    model = open_model(shared / "models" / "edgeface_xxs.pt")
    faces = sample_faces(open_images(shared / "faces" / "masked" / "bare"), 112)
    report = export.export_onnx(model, tmp_path / "int8.onnx", faces)
    assert report.int8_cosines.mean() > 0.97
    assert report.sizes[1] < report.sizes[0] / 3


def test_thresholds_hold_for_their_set_and_travel_through_every_format(tmp_path):
    spec = {"name": "mobilefacenet", "blocks": [1, 1, 1, 1], "scale": 1, "embedding_dim": 16}
    source = write_model(tmp_path / "source", spec, images=8)
    faces = write_people(tmp_path / "faces", range(8), range(4), noise=1.5)
    succeed("import", source, tmp_path / "model", "--calibrate", faces)
    thresholds, pairs = open_model(tmp_path / "model").facts.thresholds, open_pair_set(faces)
    assert {(own.set, own.mirror) for own in thresholds} == {("faces", True), ("faces", False)}
    pictures = [
        Image.fromarray(pairs.images.image(index, 112).permute(1, 2, 0).numpy())
        for index in range(len(pairs.images))
    ]
    for own in thresholds:
        rows = unit(naive_features(source, pictures, flip=own.mirror))
        is_above, same = rows @ rows.T > own.cosine, pairs.labels[:, None] == pairs.labels
        assert is_above[~same].mean() <= own.far / 2
        assert is_above[np.triu(same, 1)].mean() == pytest.approx(own.tar, abs=0.03)

    for name in ("model.pt", "model.onnx"):
        succeed("export", tmp_path / "model", "--out", tmp_path / name)
        assert open_model(tmp_path / name).facts.thresholds == thresholds
    succeed("import", tmp_path / "model", tmp_path / "bgr", "--color-order", "bgr")
    assert not open_model(tmp_path / "bgr").facts.thresholds
