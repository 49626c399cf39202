"""Every kind of model, through every command that takes one."""

import json
import re
from pathlib import Path

import numpy as np
import pytest
import torch

from recognition import Recognizer, load_model
from recognition.data import open_dataset
from tests.cli.commands import command, succeed
from tests.drawn_faces import draw, naive_features, unit, write_model, write_people
from tests.models.weights import ONLY_ONNXRUNTIME, exported
from tests.training.runs import run

SPEC = {
    "name": "mobilefacenet",
    "image_size": 32,
    "embedding_dim": 32,
    "scale": 1,
    "blocks": [1, 1, 1, 1],
}
KINDS = {
    "run": "run",
    "checkpoint": "run/checkpoints/step-00000001",
    "published": "published.pt",
    "ONNX": "foreign.onnx",
    "trained from ONNX": "from_onnx",
    "its file": "from_onnx/model/model.onnx",
    "exported": "exported.onnx",
    "bundle": "bundle",
}
PICTURES = [draw(person, shot) for person in range(12) for shot in range(3)]


class TakesLevels(torch.nn.Module):
    def __init__(self, network):
        super().__init__()
        self.network = network

    def forward(self, levels):
        return self.network(levels.permute(0, 3, 1, 2) / 127.5 - 1)


def without_learning(start, out, *more):
    """So every kind is to give the embeddings of the one network."""
    return [
        *(f"init_from={start}", "data.root=faces", f"output_dir={out}", "train.max_steps=1"),
        *("optimizer.lr=0", "train.frozen=[]" if is_graph(start) else "train.frozen=[batchnorm]"),
        *("train.batch_size=4", "train.device=cpu", "wandb.mode=disabled", *more),
    ]


def is_graph(model):
    return "onnx" in model or "bundle" in model


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_people(Path("faces"), range(12), range(3))
        write_people(Path("others"), {f"q{n}": n for n in range(20, 32)}, range(3))
        network = load_model(write_model(Path("source"), SPEC))
        torch.save(network.state_dict(), "published.pt")
        axes = {"input_names": ["data"], "dynamic_axes": {"data": {0: "batch"}}}
        exported(Path("foreign.onnx"), TakesLevels(network), (2, 32, 32, 3), **axes)
        run(without_learning("source", "run"))
        run(without_learning("foreign.onnx", "from_onnx"))
        succeed("export", "source", "--out", "exported.onnx", *ONLY_ONNXRUNTIME)
        succeed("export", "exported.onnx", "--bundle", "bundle", *ONLY_ONNXRUNTIME)
        succeed("data", "merge", "source", "faces", "--out", "merged")
        return folder, unit(naive_features("source", PICTURES))


@pytest.mark.parametrize("kind", KINDS)
def test_it_gives_the_same_embeddings_everywhere(stock, tmp_path, monkeypatch, kind):
    (folder, expected), model, out = stock, KINDS[kind], tmp_path
    monkeypatch.chdir(folder)

    def assert_is_the_network(path):
        assert (Recognizer(path).embed(PICTURES).numpy() * expected).sum(axis=1).min() > 0.9999

    assert_is_the_network(model)
    succeed("embed", model, "faces", "--out", out / "rows.npz")
    np.testing.assert_allclose(np.load(out / "rows.npz")["embeddings"], expected, atol=1e-3)
    pair = ["faces/p000/0.png", "faces/p001/0.png", "--aligned"]
    cosine = re.search(r"Cosine (-?[\d.]+\d)", succeed("compare", model, *pair))[1]
    assert float(cosine) == pytest.approx(expected[0] @ expected[3], abs=1e-3)
    ask = [*pair, "--gallery", out / "rows.npz", "--min-quality", 0, "--threshold", 0.99]
    assert ": p001 (cosine 1.0000" in succeed("identify", model, *ask)
    succeed("evaluate", model, "faces", "--compare", "other=source", "--json", out / "figures.json")
    ours, source = json.loads((out / "figures.json").read_text())["faces"]["models"].values()
    assert ours["auc"] == pytest.approx(source["auc"], abs=2e-3)

    succeed("data", "merge", model, "faces", "--out", out / "merged")
    assert open_dataset(out / "merged").fingerprint == open_dataset("merged").fingerprint
    succeed("data", "audit", model, "faces", "--out", out / "audit")
    succeed("data", "cluster", model, "faces", "--threshold", 0.5, "--out", out / "people.csv")
    succeed("data", "align", "faces", out / "aligned", "--aligned", "--model", model)

    imported = out / ("imported.onnx" if model.endswith((".onnx", "bundle")) else "imported")
    succeed("import", model, imported, "--calibrate", "others")
    assert_is_the_network(imported)
    calibrated = ["--calibrate", "others", *ONLY_ONNXRUNTIME]
    assert "onnxruntime 1." in succeed("export", model, "--out", out / "again.onnx", *calibrated)
    assert_is_the_network(out / "again.onnx")
    assert Recognizer(out / "again.onnx").thresholds
    succeed("export", model, "--bundle", out / "app", *ONLY_ONNXRUNTIME)
    assert_is_the_network(out / "app")
    assert "Use --format onnx" in command("export", model, "--out", out / "model.pt").err

    run(without_learning("source", out / "taught", f"teacher.model={model}"))
    run(without_learning(model, out / "tuned"))
    assert_is_the_network(out / "tuned")
