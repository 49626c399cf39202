"""ONNX files as other programs write them."""

import re

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from recognition import InputError, load_model
from recognition.models import open_model
from recognition.models.onnx.runtime import import_onnx, import_onnxruntime
from tests.cli.commands import refusal, succeed
from tests.drawn_faces import smooth_images, write_people
from tests.models.weights import ONLY_ONNXRUNTIME, exported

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
        (nn.Flatten(), (1, 1, SIZE, SIZE), "only models of one square colour image"),
        (nn.Flatten(), (1, 3, 112, 96), "only models of one square colour image"),
        (Network(after=lambda e: e[:, :3]), (1, 3, SIZE, SIZE), "too few for an embedding"),
        (Network(after=lambda e: e.softmax(1)), (1, 3, SIZE, SIZE), "probabilities"),
        (Network(after=lambda e: e.repeat(1, 14)[:, :212]), (1, 3, SIZE, SIZE), "landmarks"),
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


def test_a_guess_stays_marked_until_a_set_settles_it(tmp_path, capsys):
    class Picky(nn.Module):
        """Only pixels in levels of 255 get past its floor."""

        def forward(self, images):
            levels = functional.avg_pool2d(images, 4).flatten(1)
            return (levels - 5).relu() - levels.mean(1, keepdim=True).relu() + 5

    source = exported(tmp_path / "m.onnx", Picky())
    succeed("import", source, tmp_path / "guessed.onnx")
    assert open_model(tmp_path / "guessed.onnx").facts.pixels_are_assumed
    assert "are assumed" in capsys.readouterr().err
    faces = write_people(tmp_path / "faces", range(12), range(4))
    printed = succeed("import", source, tmp_path / "settled.onnx", "--calibrate", faces)
    assert re.search("(0 to 255|std 1 1 1) does best", printed)
    assert not open_model(tmp_path / "settled.onnx").facts.pixels_are_assumed


def test_a_graph_that_claims_any_batch_may_hold_a_1_inside(tmp_path):
    network = Network(after=lambda embeddings: embeddings.reshape(1, 16))
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    succeed("import", exported(tmp_path / "m.onnx", network, **axes), tmp_path / "imported.onnx")
    for name in ("m.onnx", "imported.onnx"):
        assert_gives(tmp_path / name, Network()(levels() / 127.5 - 1))


def test_a_batch_that_is_built_in_stays_unless_another_is_needed(tmp_path):
    network = Network(after=lambda rows: torch.cat([rows, torch.ones(1, 4)], dim=1))
    source, out = exported(tmp_path / "m.onnx", network), tmp_path / "out.onnx"
    for options in (["--out", out, "--batch", 2], ["--bundle", tmp_path / "bundle"]):
        assert "only work on batches of 1" in refusal("export", source, *options)
    succeed("export", source, "--out", out, *ONLY_ONNXRUNTIME)
    assert load_model(out).input.batch == 1


def test_weights_may_lie_in_a_linked_file_beside_the_graph(tmp_path):
    graph = import_onnx().load(exported(tmp_path / "m.onnx", Network()))
    (tmp_path / "blobs").mkdir()
    import_onnx().save(graph, tmp_path / "blobs/m", save_as_external_data=True, location="w.pb")
    for link, blob in (("linked.onnx", "m"), ("w.pb", "w.pb")):
        (tmp_path / link).symlink_to(f"blobs/{blob}")
    succeed("import", tmp_path / "linked.onnx", tmp_path / "imported.onnx")
    before = open_model(tmp_path / "linked.onnx").whole_digest()
    (tmp_path / "w.pb").write_bytes((tmp_path / "w.pb").read_bytes()[4:] + bytes(4))
    assert open_model(tmp_path / "linked.onnx").whole_digest() != before
    assert_gives(tmp_path / "imported.onnx", Network()(levels() / 127.5 - 1))
