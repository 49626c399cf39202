import json

import numpy as np
import pytest
import torch
from recognition.models.onnx_model import import_onnxruntime

from recognition.errors import InputError
from recognition.models import export, load_model, load_weights, save_model
from tests.drawn_faces import TINY, settled_backbone, smooth_images, unit, write_model


@pytest.mark.parametrize(
    "spec",
    [
        {"name": "iresnet18"},
        {"name": "mobilefacenet", "blocks": [1, 1, 1, 1]},
        {"name": "vit_t", "mask_ratio": 0.1},
        {"name": "small"},
        {"name": "shallow"},
        {"name": "timm", "model": "test_resnet"},
    ],
    ids=lambda spec: spec["name"],
)
@torch.no_grad()
def test_onnxruntime_gives_our_embeddings_at_any_batch(tmp_path, spec):
    import onnx

    folder = write_model(tmp_path / "model", {**spec, "image_size": 32}, images=8)
    out = tmp_path / "model.onnx"
    export.export_onnx(folder, out)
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


def test_a_file_that_disagrees_with_pytorch_is_not_written(tmp_path, monkeypatch):
    write = export._write_onnx
    other = settled_backbone(TINY, seed=1)
    monkeypatch.setattr(export, "_write_onnx", lambda path, _, spec: write(path, other, spec))
    out = tmp_path / "model.onnx"
    out.write_text("the earlier export")
    with pytest.raises(InputError, match="was not written"):
        export.export_onnx(write_model(tmp_path / "model"), out)
    assert out.read_text() == "the earlier export"


def test_a_diverged_model_is_not_exported(tmp_path):
    backbone = settled_backbone(TINY)
    backbone.norm.running_var[0] = torch.nan
    save_model(tmp_path, backbone, TINY)
    with pytest.raises(InputError, match=r"norm\.running_var is not finite"):
        export.export_onnx(tmp_path, tmp_path / "model.onnx")


def write_channel_means(path, shape, normalises=False):
    """A foreign model whose embedding is the mean of each input channel."""
    import onnx
    from onnx import TensorProto, helper, numpy_helper

    nodes = [
        helper.make_node("Sub", ["data", "mean"], ["centred"], name="_minusscalar0"),
        helper.make_node("Mul", ["centred", "scale"], ["scaled"], name="_mulscalar0"),
    ][: 2 * normalises]
    nodes.append(helper.make_node("GlobalAveragePool", ["scaled" if normalises else "data"], ["y"]))
    graph = helper.make_graph(
        nodes,
        "means",
        [helper.make_tensor_value_info("data", TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, [*shape[:2], 1, 1])],
        [
            numpy_helper.from_array(np.array(value, np.float32), name)
            for name, value in (("mean", 127.5), ("scale", 1 / 127.5))
        ],
    )
    opsets = [helper.make_opsetid("", 11)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=7), path)
    return path


@pytest.mark.parametrize("normalises", [False, True])
@pytest.mark.parametrize("batch", [1, 4, "N"])
def test_foreign_files_with_a_fixed_batch_or_their_own_normalisation(tmp_path, batch, normalises):
    model = load_model(write_channel_means(tmp_path / "m.onnx", [batch, 3, 20, 20], normalises))
    assert (model.image_size, model.embedding_dim) == (20, 3)
    images = smooth_images(7, 20)
    torch.testing.assert_close(model(images), images.mean(dim=(2, 3)))


def test_other_onnx_files_and_uses_are_refused(tmp_path):
    path = write_channel_means(tmp_path / "m.onnx", [1, 20, 20, 3])
    with pytest.raises(InputError, match="not a face embedding model"):
        load_model(path)
    with pytest.raises(InputError, match="can be run but not trained"):
        load_weights(settled_backbone(TINY), path)
