import json
import subprocess
import sys

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from recognition.backbones import Backbone
from recognition.data import open_pair_set
from recognition.errors import InputError
from recognition.models import Facts, OpenedModel, export, load_model, open_model, save_model
from recognition.models.export import Target, export_onnx
from recognition.models.onnx import graphs, int8, proof, trial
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
from tests.models.weights import ONLY_ONNXRUNTIME, exported


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """A model's folder, beside its export with thresholds. A pooling window overhangs its maps."""
    folder = tmp_path_factory.mktemp("tiny")
    write_model(folder / "model", {**TINY, "width": 32, "image_size": 36})
    faces = write_people(folder / "faces", range(16), range(2))
    options = ["--out", folder / "model.onnx", "--calibrate", faces]
    (folder / "printed").write_text(succeed("export", folder / "model", *options))
    return folder


class Awkward(Backbone):
    """The layers of timm's networks, as far as they have troubled a runtime."""

    def __init__(self):
        super().__init__(8, 16)
        self.stem, self.norm = nn.Conv2d(3, 8, 4, 4), nn.LayerNorm(8)
        self.gate, self.token = nn.Conv2d(8, 8, 1), nn.Parameter(torch.randn(1, 1, 8))

    def forward(self, images):
        maps = nn.functional.hardswish(self.stem(images))
        maps = maps * nn.functional.hardsigmoid(self.gate(maps.mean((2, 3), keepdim=True)))
        tokens = nn.functional.gelu(self.norm(maps.permute(0, 2, 3, 1)))
        tokens = tokens + torch.ones(images.shape[0], 4, 4, 8).cumsum(1).sin()
        pooled = nn.functional.adaptive_avg_pool2d(tokens.permute(0, 3, 1, 2), 1).flatten(1)
        both = torch.cat([self.token.expand(images.shape[0], -1, -1), pooled[:, None]], dim=1)
        return nn.functional.normalize(both, dim=2).sum(1)


def test_awkward_layers_are_right_on_every_runtime_at_opset_13(tmp_path):
    torch.manual_seed(0)
    model, out = OpenedModel(Awkward().eval(), TINY, Facts(), tmp_path), tmp_path / "model.onnx"
    trials = export_onnx(model, out, Target(opset=13)).trials
    assert [each.runtime for each in trials] == ["onnxruntime", "opencv", "openvino"]
    assert min(each.cosines.min() for each in trials) > 0.99999
    graph = import_onnx().load(out)
    import_onnx().checker.check_model(graph, full_check=True)
    assert (graph.ir_version, [entry.version for entry in graph.opset_import]) == (7, [13])
    assert not {"CumSum", "Sin", "Gather", "Range"} & {node.op_type for node in graph.graph.node}


@pytest.mark.parametrize(
    "spec",
    [
        {"name": "vit_t", "mask_ratio": 0.1},
        {"name": "shallow"},
        {"name": "ir", "blocks": [1, 1, 1, 1], "squeeze_excite": True, "color_order": "BGR"},
        {"name": "edgeface", "rank_ratio": 0.5},
    ],
    ids=lambda spec: spec["name"],
)
@torch.no_grad()
def test_opencv_and_onnxruntime_give_our_embeddings_at_any_batch(tmp_path, spec):
    """scripts/checks/exports.py has every family at its full size."""
    folder = write_model(tmp_path / "model", {**spec, "image_size": 32}, images=8)
    model, out = open_model(folder), tmp_path / "model.onnx"
    if spec["name"] == "vit_t":
        del model.network.blocks[1:]  # They are all alike, and slow to trace.
    report = export_onnx(model, out, Target(skipped_runtimes=["onnxruntime", "openvino"]))
    assert sorted(tmp_path.iterdir()) == [folder, out]
    assert report.trials[0].cosines.min() > 0.9999
    session = import_onnxruntime().InferenceSession(out, providers=["CPUExecutionProvider"])
    for batch in (1, 2, 7):
        images = smooth_images(batch, 32, seed=batch)
        theirs, ours = (
            session.run(None, {"images": images.numpy()})[0],
            model.network(images).numpy(),
        )
        assert (unit(theirs) * unit(ours)).sum(axis=1).min() > 0.9999
    assert unit(ours)[0] @ unit(ours)[1] < 0.99
    described = json.loads(session.get_modelmeta().custom_metadata_map["recognition"])
    assert described["input"] == json.loads((folder / "model.json").read_text())["input"]
    assert b"site-packages" not in out.read_bytes()
    # InsightFace would take such names for a normalisation inside the graph.
    assert not any(
        node.name.startswith(("Sub", "Mul")) for node in import_onnx().load(out).graph.node
    )
    # With gradients, PyTorch's attention takes the path that its counter knows.
    with (
        torch.enable_grad(),
        sdpa_kernel(SDPBackend.MATH),
        FlopCounterMode(display=False) as counter,
    ):
        model.network(smooth_images(1, 32))
    assert 2 * report.multiply_adds == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_export_says_what_it_tried_and_what_not(tiny):
    printed = (tiny / "printed").read_text()
    for words in (*proof.RUNTIMES, "MFLOPs", "on real faces", "Not tried: TensorRT"):
        assert words in printed


def test_onnx_gets_another_opset_a_fixed_batch_and_fp16_and_loses_them_again(tiny, tmp_path):
    source, fixed, free = tiny / "model.onnx", tmp_path / "fixed.onnx", tmp_path / "free.onnx"
    options = ["--opset", 13, "--batch", 2, "--fp16", *ONLY_ONNXRUNTIME]
    assert "Not tried: opencv (skipped" in succeed("export", source, "--out", fixed, *options)
    assert fixed.stat().st_size < 0.55 * source.stat().st_size
    succeed("export", fixed, "--out", free, "--opset", 17, *ONLY_ONNXRUNTIME)
    images = smooth_images(3, 36)
    for path, batch, opset in ((fixed, 2, 13), (free, None, 17)):
        model = open_model(path)
        assert model.network.input.batch == batch
        assert import_onnx().load(path).opset_import[0].version == opset
        assert model.facts == open_model(source).facts
        assert (
            torch.cosine_similarity(model.network(images), load_model(source)(images)).min()
            > 0.9999
        )


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("import os; os.abort()", "Aborted"),
        ("raise ValueError('no such layer')", "no such layer"),
        (
            "forward = lambda output: np.ones((len(images[-1]), 48))",
            "its cosine to the model is only",
        ),
    ],
)
def test_a_runtime_that_fails_is_a_fault(tiny, tmp_path, monkeypatch, code, message):
    (tmp_path / "cv2.py").write_text(
        "import sys, numpy as np\n__version__, images, dnn = '0', [], sys.modules[__name__]\n"
        f"setNumThreads, setInput, readNetFromONNX = id, images.append, lambda _: dnn\n{code}"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(proof, "RUNTIMES", {"opencv": "cv2"})
    said = refusal("export", tiny / "model.onnx", "--bundle", tmp_path / "bundle")
    assert message in said
    assert "--skip-runtime opencv" in said
    assert {path.name for path in tmp_path.iterdir()} <= {"cv2.py", "__pycache__"}


def test_openvino_is_imported_without_its_telemetry(tiny, tmp_path):
    (tmp_path / "openvino_telemetry.py").write_text("raise SystemExit('It was imported.')")
    code = "import runpy, sys; runpy.run_path(sys.argv[1])['open_with']('openvino', sys.argv[2])"
    words = [sys.executable, "-c", code, trial.__file__, tiny / "model.onnx"]
    ended = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr


def test_a_file_that_disagrees_with_pytorch_is_not_written(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_traced", lambda _: import_onnx().load(tiny / "model.onnx"))
    other = write_model(tmp_path / "model", {**TINY, "image_size": 36}, seed=1)
    out = tmp_path / "model.onnx"
    out.write_text("the earlier export")
    assert "does not give the model's" in refusal("export", other, "--out", out, "--overwrite")
    assert out.read_text() == "the earlier export"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either --out FILE or --bundle"),
        ("--out a.onnx --bundle a", "either --out FILE or --bundle"),
        ("--out a.onnx --fp16 --int8 faces", "Give one"),
        ("--out a.pt --batch 1", "Use --format onnx"),
        ("--out a.onnx --batch 5000", "--batch is 5000"),
    ],
)
def test_options_that_contradict_are_refused(tiny, monkeypatch, options, message):
    monkeypatch.chdir(tiny)
    assert message in refusal("export", "model", *options.split())


def test_a_diverged_model_is_not_exported(tmp_path):
    backbone = settled_backbone(TINY)
    backbone.norm.running_var[0] = torch.nan
    save_model(tmp_path, backbone, TINY)
    with pytest.raises(InputError, match=r"norm\.running_var is not finite"):
        export_onnx(open_model(tmp_path), tmp_path / "model.onnx", Target())


def test_int8_is_smaller_and_close_and_says_what_it_costs(tiny, tmp_path, monkeypatch):
    fp32, rounded, faces = tiny / "model.onnx", tmp_path / "int8.onnx", tiny / "faces"

    def timed(*arguments):
        for each in proof.prove(*arguments):
            yield each._replace(milliseconds=1.5 if each.weights == "int8" else 1.0)

    monkeypatch.setattr(export, "prove", timed)
    printed = succeed("export", fp32, "--out", rounded, "--int8", faces, *ONLY_ONNXRUNTIME[2:])
    assert rounded.stat().st_size < fp32.stat().st_size / 3
    images = smooth_images(8, 36)
    cosines = torch.cosine_similarity(load_model(rounded)(images), load_model(fp32)(images))
    assert 0.997 < cosines.min() < 1 - 1e-6
    assert "on opencv, int8 takes 1.50 times as long" in printed
    assert open_model(fp32).facts.thresholds
    assert not open_model(rounded).facts.thresholds
    assert "thresholds do not hold for int8" in printed
    again = ["--out", tmp_path / "a.onnx", "--int8", faces]
    assert "quantised already" in refusal("export", rounded, *again)
    # Two products of 8-bit activations and such weights fit in the 16 bits that AVX2 sums them in.
    arrays = map(import_onnx().numpy_helper.to_array, import_onnx().load(rounded).graph.initializer)
    assert (
        2 * 255 * max(abs(array.astype(int)).max() for array in arrays if array.dtype == "i1")
        < 2**15
    )


def test_int8_leaves_alone_the_layer_that_cannot_bear_it(tmp_path):
    torch.manual_seed(0)
    first, fragile, last = nn.Conv2d(3, 8, 4, 4), nn.Conv2d(8, 9, 1), nn.Conv2d(9, 16, 4)
    # One huge channel, which nothing reads, takes up the whole range of a layer's output.
    fragile.bias.data[8] = 1e3
    network = nn.Sequential(first, fragile, nn.Tanh(), last, nn.Flatten()).eval()
    last.weight.data[:, 8] = 0
    path = exported(tmp_path / "m.onnx", network, (1, 3, 16, 16))
    faces = ((smooth_images(16, 16) + 1) * 127.5).byte()
    target = Target(weights="int8", skipped_runtimes=proof.RUNTIMES)
    assert export_onnx(open_model(path), tmp_path / "int8.onnx", target, faces).spared_layers == 1
    weights = import_onnx().load(tmp_path / "int8.onnx").graph.initializer
    types = {tuple(tensor.dims): tensor.data_type for tensor in weights if len(tensor.dims) == 4}
    assert types == {(8, 3, 4, 4): 3, (9, 8, 1, 1): 1, (16, 9, 4, 4): 3}  # 1 is fp32, and 3 int8.


def test_int8_that_has_moved_too_far_is_not_written(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(int8, "_LARGEST_WEIGHT", 0.7)
    monkeypatch.setattr(int8, "_CLOSE_COSINE", 0)
    options = ["--out", tmp_path / "a.onnx", "--int8", tiny / "faces", *ONLY_ONNXRUNTIME]
    assert "Leave out --int8" in refusal("export", tiny / "model.onnx", *options)
    assert not any(tmp_path.iterdir())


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

    for name, options in (("model.pt", []), ("model.onnx", ONLY_ONNXRUNTIME)):
        succeed("export", tmp_path / "model", "--out", tmp_path / name, *options)
        assert open_model(tmp_path / name).facts.thresholds == thresholds
    succeed("import", tmp_path / "model", tmp_path / "bgr", "--color-order", "bgr")
    assert not open_model(tmp_path / "bgr").facts.thresholds
