"""The manual's commands that start a script of ours, or a program that is not ours."""

import argparse
import ast
import json
import re
import runpy
import subprocess
import sys

import pytest
import yaml
from torch.distributed.run import get_args_parser as torchrun_parser

from recognition.storage.copies import cache_folder
from tests.manual import MANUAL, PAGES, TRAINERS, arguments_after, arguments_of, blocks, commands_in
from tests.training.runs import ROOT

COMMANDS = list(commands_in(MANUAL))
BUNDLES_SCRIPT = ROOT / "recognition/models/bundle/recognizer.py"
IN_TEST_MANUAL = (*TRAINERS, "recognition", "recognition.benchmark", "torchrun")
OTHERS = [words for words in COMMANDS if arguments_after(IN_TEST_MANUAL, words) is None]


def script_and_arguments(words):
    if words[0] == "scripts/check_gpu.sh":
        return ROOT / "scripts/checks/gpu_report.py", words[1:]
    if words[:2] == ["python", "-m"]:
        return ROOT / f"{words[2].replace('.', '/')}.py", words[3:]
    return BUNDLES_SCRIPT if words[1] == "app/recognizer.py" else ROOT / words[1], words[2:]


def stopping_after(parse):
    def parse_and_stop(parser):
        parse(parser)
        sys.exit("accepted")

    return parse_and_stop


def whole_block(page, program):
    (block,) = (block for block in blocks(PAGES[page], "sh") if block.startswith(program))
    return block


def test_no_command_goes_unchecked():
    checked_here = {"python", "scripts/check_gpu.sh", "pip", "pytest", "docker", "kubectl"}
    checked_here |= {"grep", "tail", "rm"}
    for words in OTHERS:
        sets_a_variable = words[0] == "export" or re.fullmatch(r"[A-Z]+=\S+", " ".join(words))
        makes_a_venv = " ".join(words) in ("python3 -m venv .venv", ". .venv/bin/activate")
        assert words[0] in checked_here or sets_a_variable or makes_a_venv, words


@pytest.mark.parametrize(
    "words",
    [words for words in OTHERS if words[0] in ("python", "scripts/check_gpu.sh")],
    ids=lambda words: " ".join(words[:3]),
)
def test_a_script_accepts_its_arguments(words, monkeypatch):
    script, arguments = script_and_arguments(words)
    monkeypatch.setattr("sys.argv", [str(script), *arguments])
    for name in ("parse_args", "parse_intermixed_args"):
        parse = getattr(argparse.ArgumentParser, name)
        monkeypatch.setattr(argparse.ArgumentParser, name, stopping_after(parse))
    with pytest.raises(SystemExit, match="accepted"):
        runpy.run_path(str(script), run_name="__main__")


def test_the_readmes_test_command_is_that_of_ci():
    (command,) = (" ".join(words) for words in OTHERS if words[0] == "pytest")
    assert command in (ROOT / ".ci/run").read_text().splitlines()


def test_the_bundles_packages_are_all_that_it_imports():
    (packages,) = (words[2:] for words in OTHERS if words[0] == "pip" and "-e" not in words)
    imported = {
        node.module if isinstance(node, ast.ImportFrom) else node.names[0].name
        for node in ast.walk(ast.parse(BUNDLES_SCRIPT.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
    }
    modules = {"cv2" if package.startswith("opencv") else package for package in packages}
    assert imported - sys.stdlib_module_names == modules


@pytest.mark.parametrize("words", arguments_of("docker"))
def test_docker_runs_the_image_that_was_built_and_keeps_its_runs(words):
    dockerfile = (ROOT / "Dockerfile").read_text()
    if words[0] == "build":
        assert words[1:] == ["-t", "recognition", "."]
        return
    folder = re.findall(r"^WORKDIR (.*)", dockerfile, re.M)[-1]
    assert f"runs:{folder}/runs" in words
    default = json.loads(re.search(r"^CMD (.*)", dockerfile, re.M)[1])
    parsed = torchrun_parser().parse_args(words[words.index("recognition") + 1 :] or default)
    assert parsed.training_script == "recognition.train"
    waits = re.search(r"--stop-timeout=(\d+)", " ".join(words))[1]
    assert int(waits) > int(re.search(r"--shutdown-timeout=(\d+)", dockerfile)[1])


@pytest.mark.parametrize("words", arguments_of("kubectl"))
def test_kubectl_is_given_the_manifest_and_the_secret_that_it_reads(words):
    manifest = ROOT / "scripts/kubernetes.yaml"
    if words[:2] == ["apply", "-f"]:
        assert ROOT / words[2] == manifest
        return
    _, job = yaml.safe_load_all(manifest.read_text())
    (container,) = job["spec"]["template"]["spec"]["containers"]
    assert words[:4] == [
        "create",
        "secret",
        "generic",
        container["envFrom"][0]["secretRef"]["name"],
    ]


def test_grep_shows_time_shares_that_add_up(trained, tmp_path):
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs/first").symlink_to(trained)
    command = ["bash", "-c", whole_block("troubleshooting.md", "grep")]
    printed = subprocess.check_output(command, cwd=tmp_path, text=True)
    shares = json.loads("{" + ",".join(printed.splitlines()) + "}")
    assert set(shares) == set(re.findall(r"`(train/time_share\w+)`", PAGES["troubleshooting.md"]))
    assert sum(shares.values()) == pytest.approx(1)


def test_rm_clears_the_copies_from_buckets(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    (face := cache_folder() / "face.jpg").touch()
    subprocess.run(["bash", "-c", whole_block("buckets.md", "rm")], check=True)
    assert not face.exists()
