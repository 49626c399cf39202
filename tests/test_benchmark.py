"""The benchmark compares like with like. Nothing here is timed."""

import itertools
import json
import sys

import pytest
import torch
from PIL import Image

from recognition import ArcFace, fit, load_model
from recognition.benchmark import embeddings, measure, reading, templates
from recognition.benchmark.__main__ import main
from recognition.benchmark.head import timing as head
from recognition.distributed import world_size
from recognition.evaluation.protocols.all_pairs import open_all_pairs
from recognition.inference.embedder import Embedder
from tests.training.runs import TINY_NET


def first_step(contender):
    case = head.Case(classes=301, sample_rate=1.0, batch_size=12, width=16)
    module, optimizer, centers = head._build(case, contender, torch.device("cpu"))
    optimizer.param_groups[0]["lr"] = 1e-3
    if contender == "sgd":  # The baselines differentiate through the margin.
        module.margin = ArcFace(0.5, straight_through=False)
    rows, labels = head._batch(case, centers, "trained", seed=0)
    before, rows = centers.clone(), rows.clone().requires_grad_()
    loss = module(rows, labels)
    loss.backward()
    optimizer.step()
    # Only ours scales the gradient for DDP.
    gradient = rows.grad / (world_size() if contender == "sgd" else 1)
    return loss.detach(), gradient, centers - before


@pytest.mark.parametrize(("size", "baseline"), [(1, "dense"), (2, "dense"), (1, "pml")])
def test_the_baselines_take_the_same_step_as_ours(ranks, size, baseline):
    found, expected = (ranks(size, first_step, name) for name in (baseline, "sgd"))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


linux_only = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


@pytest.fixture
def results(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def run(*arguments):
        main([*map(str, arguments), f"--json={tmp_path}/results.json"])
        return json.loads((tmp_path / "results.json").read_text())

    return run


def script_the_clock(monkeypatch, *works):
    """Each work takes its three times in the timed rounds, and an hour in the two before them."""
    rounds = [[3600] * len(works)] * 2 + list(zip(*works, strict=True))
    seconds = itertools.cycle(itertools.chain.from_iterable(rounds))
    monkeypatch.setattr(measure, "seconds_of", lambda work, _: (work(), next(seconds))[1])


@linux_only
def test_each_head_is_set_against_the_floor_round_by_round(results, tmp_path, monkeypatch, capsys):
    script_the_clock(monkeypatch, [1, 2, 4], [3, 10, 8])
    heads = results(
        "head", "--case=3072,0.5,8", "--dim=16", "--repeats=3", f"--plot={tmp_path}/plot.png"
    )
    assert [(row["contender"], row["centers"]) for row in heads] == [
        (name, kind) for name in ("sgd", "lamb", "dense", "pml") for kind in ("random", "trained")
    ]
    for row in heads:
        # The floor runs two tiles of 1,024 for 1,536 classes, so three quarters of it count.
        assert (row["milliseconds"], row["floor_milliseconds"]) == (8000, 1500)
        assert row["time_ratio"] == 4
    assert "lamb trained 8,000 1,500 4 " in " ".join(capsys.readouterr().out.split())
    assert Image.open(tmp_path / "plot.png").format == "PNG"


def test_growth_is_relative_to_the_first_size(results, monkeypatch):
    script_the_clock(monkeypatch, [1, 2, 4], [3, 10, 8])
    found = results("growth", "--classes", "200", "2000", "--sampled=150", "--repeats=3")
    assert [(row["milliseconds"], row["time_ratio"]) for row in found] == [(2000, 1), (8000, 3)]


@linux_only
def test_the_step_is_set_against_backbone_plus_floor(results, monkeypatch):
    script_the_clock(monkeypatch, [1, 1, 1], [1, 3, 7], [6, 20, 16])
    (step,) = results("step", *TINY_NET, "train.batch_size=8", "--repeats=3")
    assert (step["time_ratio"], step["samples_per_second"]) == (3, 0.5)


@linux_only
def test_the_step_is_set_against_a_conventional_one(results, monkeypatch):
    script_the_clock(monkeypatch, [1] * 3, [1] * 3, [2, 2, 4], [4, 8, 8])
    (step,) = results("step", *TINY_NET, "train.batch_size=8", "--repeats=3", "--conventional")
    assert (step["conventional_samples_per_second"], step["speedup"]) == (1, 2)


def test_loaders_are_set_against_image_folder(results, monkeypatch, tmp_path):
    script_the_clock(monkeypatch, [4, 4, 4], *[[1, 2, 8]] * 12)
    monkeypatch.setattr(reading, "_BATCHES_A_ROUND", 1)
    stock, *ours = results("loader", reading._draw_folder(tmp_path / "drawn", 128), "--repeats=3")
    assert (stock["images_per_second"], stock["speed_ratio"]) == (32, 1)
    assert [(row["images_per_second"], row["speed_ratio"]) for row in ours] == [(64, 2)] * 12
    assert [row["share_of_decoding"] for row in (stock, ours[0])] == [0.5, 1]


@linux_only
def test_a_checkpoint_is_saved_and_then_loaded(results, tmp_path):
    command = ["checkpoint", tmp_path / "run", *TINY_NET, "data.synthetic_classes=100"]
    saves = ["save", "reserving memory", "background save"]
    assert [[row["work"] for row in results(*command)] for _ in range(2)] == [saves, ["resume"]]


@linux_only
def test_the_index_and_the_templates_are_checked_as_they_are_measured(results, monkeypatch):
    for module in (reading, templates):  # A new process would spend seconds on imports.
        monkeypatch.setattr(module, "in_new_process", lambda function, *given: function(*given))
    monkeypatch.setattr(reading, "_STEPS", {1: "early", 2: "late"})
    assert [row["records"] for row in results("index", "--records=500")] == [50, 500]
    assert [row["pairs"] for row in results("templates", "--fraction=0.001")] == [15_658] * 2


@linux_only
def test_the_pairs_benchmark_scores_every_pair(results):
    (row,) = results("pairs", "--faces=60", "--dim=8", "--repeats=1")
    assert row["pairs"] == 60 * 59 // 2


@linux_only
def test_the_search_benchmark_finds_its_people(results, monkeypatch):
    monkeypatch.setattr(embeddings, "in_new_process", lambda function, *given: function(*given))
    assert [row["right"] > 0.99 for row in results("search", "--faces", 2000)] == [True] * 3


@linux_only
def test_the_align_benchmark_runs_both_methods_on_every_copy(results, shared):
    detector = shared / "models" / "face_detection_yunet_2023mar.onnx"
    options = ["--detector", detector, "--copies", 2, "--repeats", 1]
    rows = results("align", shared / "faces" / "lfw_unaligned", *options)
    assert [(row["method"], row["photographs"]) for row in rows] == [
        ("OpenCV", 22),
        ("ours", 22),
    ] * 2


@pytest.mark.parametrize("margin", ["arcface", "cosface"])
def test_the_head_takes_few_launches_and_moves_little(results, margin):
    pytest.importorskip("triton")
    cases = ["--case=93431,1,1024", "--case=2e6,0.2,1024"]
    found = results("launches", *cases, "--ranks=8", f"--margin={margin}")
    for row, sampled, limit in zip(found, (11_679, 50_000), (0.3713e9, 1.4486e9), strict=True):
        assert 30 < row["launches"] <= 45
        assert (row["waits"], row["collectives"]) == (0, 3)
        # At the least, the update reads and writes the centres and their momentum.
        assert 16 * 512 * sampled < row["bytes"] <= limit


def test_a_race_scores_what_evaluate_would(results, faces, unseen, tmp_path):
    common = [*TINY_NET, f"data.root={faces}", "train.batch_size=16", "train.epochs=4"]
    plot = tmp_path / "race.png"
    rows = results("race", *common, "--sets", unseen, "--points=2", f"--plot={plot}")
    steps = [(row["setting"], row["step"]) for row in rows]
    assert steps == [("pace=plain", 12), ("pace=plain", 23), ("pace=fast", 3), ("pace=fast", 5)]
    model = load_model(fit(*common, "pace=fast", f"output_dir={tmp_path}/run"))
    roc = open_all_pairs(str(unseen)).run(Embedder(model, torch.device("cpu")), "").roc
    assert rows[-1][str(unseen)] == pytest.approx(100 - 100 * roc.tar_at(0.01))
    assert Image.open(plot).format == "PNG"
