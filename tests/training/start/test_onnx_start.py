"""Training an ONNX file, and the file that comes of it."""

import shutil

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from recognition import InputError, load_model
from recognition.models import as_trainable, open_model
from recognition.models.onnx.operators import OPERATORS
from recognition.models.onnx.runtime import import_onnx, import_onnxruntime
from recognition.models.onnx.trainable import OnnxNetwork
from tests.cli import commands
from tests.cli.commands import succeed
from tests.drawn_faces import smooth_images
from tests.models.weights import exported
from tests.training.runs import assert_identical, checkpoint, refusal, run, saved_tensors


class Network(nn.Module):
    """It takes levels with the channels last, and has a little of every family of face model."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        layers = nn.Conv2d(3, 8, 4, 4), nn.BatchNorm2d(8), nn.PReLU(8), nn.MaxPool2d(3, 2, 1)
        self.stem, self.norm = nn.Sequential(*layers), nn.LayerNorm(8)
        self.mix, self.out = nn.Linear(8, 24), nn.Linear(128, 16)
        for weight in self.parameters():
            weight.data += 0.1 * torch.randn_like(weight)

    def forward(self, levels):
        tokens = self.stem((levels.permute(0, 3, 1, 2) - 127.5) / 127.5).flatten(2).transpose(1, 2)
        queries, keys, values = self.mix(self.norm(tokens)).chunk(3, dim=2)
        tokens = tokens + functional.gelu((queries @ keys.transpose(1, 2)).softmax(2) @ values)
        return self.out(tokens.reshape(len(levels), -1))


def written(path, batch=1, **options):
    names = {"input_names": ["data"], "output_names": ["fc1"], "do_constant_folding": False}
    return exported(path, Network(), (batch, 32, 32, 3), **names, **options)


def as_levels(images):
    return (images.permute(0, 2, 3, 1) + 1) * 127.5


def command(model, faces, out, *more):
    return [
        *("experiment=harden", f"init_from={model}", f"data.root={faces}", f"output_dir={out}"),
        *("train.max_steps=4", "train.batch_size=6", "train.device=cpu", "wandb.mode=disabled"),
        *more,
    ]


@pytest.mark.parametrize(("batch", "opset"), [(1, 11), (2, 18)])
def test_a_step_is_that_of_the_pytorch_form(tmp_path, batch, opset):
    source, images = Network().eval(), smooth_images(5, 32)
    source.stem[1].requires_grad_(False)
    graph = as_trainable(open_model(written(tmp_path / "m.onnx", batch, opset_version=opset)))
    moves = []
    for network, given in ((source, as_levels(images)), (graph.network, images)):
        before = network(given)
        before.square().mean().backward()
        torch.optim.SGD(network.parameters(), 0.05).step()
        moves.append(network(given) - before)
    assert (moves[1] - moves[0]).norm() < 1e-3 * moves[0].norm()


def test_what_cannot_be_trained_is_refused_by_its_operator(tmp_path, monkeypatch):
    onnx, path = import_onnx(), written(tmp_path / "m.onnx", opset_version=17)
    monkeypatch.setitem(OPERATORS, "Erf", torch.tanh)
    with pytest.raises(InputError, match=r"m\.onnx: Erf, .* does not give in PyTorch"):
        as_trainable(open_model(path))
    model = onnx.load(path)
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0.1), "step"))
    model.graph.node[-1].output[0] = "exact"
    model.graph.node.append(onnx.helper.make_node("QuantizeLinear", ["exact", "step"], ["int8"]))
    model.graph.node.append(onnx.helper.make_node("DequantizeLinear", ["int8", "step"], ["fc1"]))
    onnx.save(model, path)
    with pytest.raises(InputError, match=r"DequantizeLinear, .* cannot be trained"):
        as_trainable(open_model(path))


def test_it_resumes_exactly_and_ends_as_a_file_with_the_originals_ports(
    ranks, faces, tmp_path, monkeypatch
):
    model, whole, resumed = written(tmp_path / "m.onnx"), tmp_path / "whole", tmp_path / "resumed"
    teacher = f"teacher.model={shutil.copy(model, tmp_path / 'teacher.onnx')}"
    ranks(2, run, command(model, faces, whole))
    ranks(2, run, command(model, faces, resumed, "train.stop_after_steps=2"))
    assert "adapter=lora" in refusal(command(model, faces, tmp_path / "lora", "adapter=lora"))
    model.unlink()  # The checkpoint has the graph.
    ranks(2, run, command(model, faces, resumed, teacher))
    assert_identical(*(saved_tensors(checkpoint(folder, 4)) for folder in (resumed, whole)))

    succeed("export", resumed, "--out", tmp_path / "new.onnx")
    assert (tmp_path / "new.onnx").read_bytes() == (resumed / "model" / "model.onnx").read_bytes()
    old, new = (import_onnx().load(tmp_path / name).graph for name in ("teacher.onnx", "new.onnx"))
    assert (new.input, new.output, new.node) == (old.input, old.output, old.node)
    assert new.initializer != old.initializer
    image, session = (
        smooth_images(1, 32),
        import_onnxruntime().InferenceSession(tmp_path / "new.onnx"),
    )
    (found,) = session.run(["fc1"], {"data": as_levels(image).numpy()})
    np.testing.assert_allclose(found, load_model(resumed)(image).detach(), atol=1e-4)

    monkeypatch.setattr(OnnxNetwork, "write", lambda _, path, __: written(path))
    assert "does not give" in commands.refusal("export", resumed, "--out", tmp_path / "stale.onnx")
    assert not (tmp_path / "stale.onnx").exists()
