"""ONNX files as other programs write them."""

import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from recognition import InputError, load_model
from recognition.models import open_trainable
from recognition.models.onnx.runtime import import_onnxruntime
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import smooth_images

SIZE = 20
MEAN, STD = torch.tensor([[123.675, 116.28, 103.53], [58.395, 57.12, 57.375]]).view(2, 3, 1, 1)


class Network(nn.Module):
    """Always the same filters, between `before` and `after`."""

    def __init__(self, before=lambda images: images, after=lambda embeddings: embeddings):
        super().__init__()
        torch.manual_seed(0)
        self.filters, self.before, self.after = nn.Conv2d(3, 4, 10, 10), before, after

    def forward(self, images):
        return self.after(self.filters(self.before(images)).flatten(1))


def exported(path, network, shape=(1, 3, SIZE, SIZE), dtype=torch.float32, **options):
    with warnings.catch_warnings(action="ignore"):
        example = (torch.zeros(shape, dtype=dtype),)
        torch.onnx.export(network.eval(), example, path, **{"dynamo": False, **options})
    return path


def levels(count=5):
    return ((smooth_images(count, SIZE) + 1) * 127.5).round()


@torch.no_grad()
def assert_gives(path, expected):
    found = load_model(path)(levels() / 127.5 - 1)
    assert torch.cosine_similarity(found, expected).min() > 0.99999


def as_batch_norm():
    norm = nn.BatchNorm2d(3, affine=False)
    norm.running_mean.fill_(127.5)
    norm.running_var.fill_(127.5**2)
    return norm


@pytest.mark.parametrize(
    ("before", "takes"),
    [
        (lambda x: x, lambda x: x / 127.5 - 1),
        (lambda x: (x - 127.5) * (1 / 127.5), lambda x: x),
        (lambda x: (x - 127.5) / 127.5, lambda x: x),
        (lambda x: x / 127.5 - 1, lambda x: x),
        (lambda x: (x / 255 - 0.5) / 0.5, lambda x: x),
        (lambda x: ((x - MEAN) / STD)[:, [2, 1, 0]], lambda x: x),
        (lambda x: (x - 0.5) / 0.5, lambda x: x / 255),
        (lambda x: (x - MEAN / 255) / (STD / 255), lambda x: x / 255),
        (lambda x: functional.pad(x / 127.5 - 1, (0, 2, 0, 2)), lambda x: x),
        (as_batch_norm(), lambda x: x),
    ],
)
def test_a_graph_that_normalises_is_not_normalised_twice(tmp_path, before, takes):
    network = Network(before).eval()
    assert_gives(exported(tmp_path / "m.onnx", network), network(takes(levels())))


def test_so_it_is_with_pytorchs_newer_exporter(tmp_path):
    network = Network(lambda x: (x - 127.5) / 128)
    assert_gives(exported(tmp_path / "m.onnx", network, dynamo=True), network(levels()))


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8])
@pytest.mark.parametrize("batch", [1, 4])
def test_channels_may_come_last_and_the_batch_be_fixed(tmp_path, dtype, batch):
    network = Network(lambda x: x.permute(0, 3, 1, 2).float() / 127.5 - 1)
    path = exported(tmp_path / "m.onnx", network, (batch, SIZE, SIZE, 3), dtype)
    expected = Network()(levels() / 127.5 - 1)
    assert_gives(path, expected)
    succeed("import", path, tmp_path / "imported.onnx")
    assert_gives(tmp_path / "imported.onnx", expected)


@pytest.mark.parametrize(
    ("after", "names"),
    [
        (lambda e: (functional.normalize(e), e.norm(dim=1, keepdim=True)), None),
        (lambda e: (e.norm(dim=1), e, functional.normalize(e)), None),
        (lambda e: (e.view(-1, 4, 2, 2), e[:, :, None, None]), None),
        (lambda e: (e[:, :9].softmax(1), e), ["classes", "embedding"]),
    ],
)
def test_the_embedding_is_found_among_other_outputs(tmp_path, after, names):
    path = exported(tmp_path / "m.onnx", Network(after=after), output_names=names)
    assert_gives(path, Network()(levels() / 127.5 - 1))


@pytest.mark.parametrize(
    ("network", "shape", "message"),
    [
        (Network(after=lambda e: (e, e[:, :9])), (1, 3, SIZE, SIZE), "Several outputs"),
        (Network(after=lambda e: e.view(-1, 4, 2, 2)), (1, 3, SIZE, SIZE), "not one vector"),
        (nn.Flatten(), (1, 1, SIZE, SIZE), "must take one input of shape"),
    ],
)
def test_other_graphs_are_refused(tmp_path, network, shape, message):
    with pytest.raises(InputError, match=message):
        load_model(exported(tmp_path / "m.onnx", network, shape))


def test_an_assumption_is_stated_until_import_records_the_right_pixels(tmp_path, capsys):
    source, imported = exported(tmp_path / "m.onnx", Network()), tmp_path / "imported.onnx"
    load_model(source)
    assert capsys.readouterr().err.count("so it gets RGB from -1 to 1") == 1
    pixels = ["--mean", *MEAN.flatten().tolist(), "--std", *STD.flatten().tolist()]
    succeed("import", source, imported, "--color-order", "bgr", *pixels)
    expected = Network()(((levels() - MEAN) / STD).flip(1)).detach()
    assert_gives(imported, expected)
    assert not capsys.readouterr().err
    # The conversion is in the graph, so that any other program can use the file too.
    session = import_onnxruntime().InferenceSession(imported, providers=["CPUExecutionProvider"])
    (found,) = session.run(None, {"images": (levels()[:1] / 127.5 - 1).numpy()})
    np.testing.assert_allclose(found, expected[:1], atol=1e-4)
    assert "preprocessing in its graph" in refusal("import", imported, tmp_path / "b.onnx", *pixels)


def test_onnx_cannot_be_trained(tmp_path):
    with pytest.raises(InputError, match="can be run but not trained"):
        open_trainable(exported(tmp_path / "m.onnx", Network()))
