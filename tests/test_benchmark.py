"""The benchmark compares like with like. Nothing here is timed."""

import json
import subprocess
import sys

import pytest
import torch
from PIL import Image

from recognition.benchmark import head
from recognition.distributed import world_size
from tests.training.runs import TINY_NET


def first_step(contender):
    case = head.Case(classes=301, sample_rate=1.0, batch_size=12, width=16)
    module, optimizer, centers = head._build(case, contender, torch.device("cpu"))
    optimizer.param_groups[0]["lr"] = 1e-3
    embeddings, labels = head._batch(case, centers, "trained", seed=0)
    before, embeddings = centers.clone(), embeddings.clone().requires_grad_()
    loss = module(embeddings, labels)
    loss.backward()
    optimizer.step()
    # Only ours scales the gradient for DDP.
    gradient = embeddings.grad / (world_size() if contender == "sgd" else 1)
    return loss.detach(), gradient, centers - before


@pytest.mark.parametrize(("size", "baseline"), [(1, "dense"), (2, "dense"), (1, "pml")])
def test_the_baselines_take_the_same_step_as_ours(ranks, size, baseline):
    found, expected = (ranks(size, first_step, name) for name in (baseline, "sgd"))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_commands_report_every_contender(tmp_path):
    def results(*arguments):
        command = [sys.executable, "-m", "recognition.benchmark", *arguments, "--repeats=1"]
        subprocess.run([*command, f"--json={tmp_path}/results.json"], check=True)
        return json.loads((tmp_path / "results.json").read_text())

    heads = results("head", "--case=3000,0.5,8", "--dim=16", f"--plot={tmp_path}/plot.png")
    assert [(own["contender"], own["centers"]) for own in heads] == [
        (name, kind) for name in ("sgd", "lamb", "dense", "pml") for kind in ("random", "trained")
    ]
    for own in heads:
        assert own["time_ratio"] == pytest.approx(own["milliseconds"] / own["floor_milliseconds"])
    assert Image.open(tmp_path / "plot.png").format == "PNG"
    first, second = results("growth", "--classes", "200", "2000", "--sampled=150")
    assert second["time_ratio"] == pytest.approx(second["milliseconds"] / first["milliseconds"])
    (step,) = results("step", *TINY_NET, "train.batch_size=8")
    bound = step["backbone_milliseconds"] + step["floor_milliseconds"]
    assert step["time_ratio"] == pytest.approx(step["milliseconds"] / bound)
