"""The examples in docs/library.md run as printed, and the manual's links lead somewhere."""

import re
import subprocess
import sys

import pytest

import recognition
from recognition.jobs.composition import compose_config
from recognition.jobs.job import run_job as train
from tests.training.runs import ROOT, TINY_NET, metrics, torchrun

LIBRARY = (ROOT / "docs" / "library.md").read_text()
LOOP, MARGIN = re.findall(r"```python\n(.*?)```", LIBRARY, re.S)


def test_the_plain_loop_learns_alone_and_on_two_ranks(tmp_path):
    script, log = tmp_path / "loop.py", tmp_path / "log"
    script.write_text(LOOP)
    alone = subprocess.run([sys.executable, script], capture_output=True, text=True, check=True)
    with torchrun([], log, script=script) as job:
        assert job.wait(200) == 0, log.read_text()
    accuracies = re.findall(r"accuracy (\d\.\d\d)", alone.stdout + log.read_text())
    assert len(accuracies) == 3
    assert min(map(float, accuracies)) > 0.9


def test_a_new_margin_takes_one_class_and_one_file(tmp_path, monkeypatch):
    (tmp_path / "my_margin.py").write_text(MARGIN)
    (tmp_path / "margin").mkdir()
    (settings,) = re.findall(r"```yaml\n(.*?)```", LIBRARY, re.S)
    (tmp_path / "margin" / "proportional.yaml").write_text(settings)
    monkeypatch.syspath_prepend(tmp_path)
    losses = []
    for number, margin in enumerate([["margin=proportional"], ["margin=cosface", "margin.m=0"]]):
        folder = tmp_path / f"run{number}"
        overrides = [*TINY_NET, "data=synthetic", "train.max_steps=1", f"output_dir={folder}"]
        train(compose_config([*overrides, *margin], tmp_path))
        losses.append(metrics(folder)[-1]["train/loss"])
    # An untrained model's target cosines are about 0, where this margin is m / 2.
    assert losses[0] - losses[1] == pytest.approx(64 * 0.4 / 2, rel=0.15)


def test_every_public_name_is_documented():
    prose = re.sub(r"```.*?```", "", LIBRARY, flags=re.S)
    assert not set(recognition.__all__) - set(re.findall(r"`(\w+)[`(]", prose))


def test_links_lead_to_pages_and_headings():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                assert anchor in [own.lower().replace(" ", "-") for own in headings], page.name
