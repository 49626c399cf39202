"""Hydra's flags, and the files that a run can start from."""

import os
import subprocess
import sys
from dataclasses import asdict

import pytest
import yaml
from safetensors.torch import load_file

from recognition.jobs import config_folder
from recognition.jobs.composition import compose_config
from recognition.train import main
from tests.drawn_faces import TINY, write_model
from tests.training.runs import ROOT, assert_identical, checkpoint, saved_tensors, settings


def options(group):
    return sorted(f"{group}={path.stem}" for path in config_folder().glob(f"{group}/*.yaml"))


@pytest.fixture
def shown(capsys):
    def shown(*arguments):
        assert main([str(word) for word in arguments]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    return shown


@pytest.fixture
def refused(capsys):
    def refused(*arguments):
        with pytest.raises(SystemExit):
            main([str(word) for word in arguments])
        message = capsys.readouterr().err
        assert "Traceback" not in message
        return message

    return refused


def runs_again_identically(overrides, folder):
    assert main([*overrides, "train.max_steps=3", f"output_dir={folder}/a"]) == 0
    assert main([f"--config-name={folder}/a/config.yaml", f"output_dir={folder}/b"]) == 0
    assert_identical(*(saved_tensors(checkpoint(folder / name, 3)) for name in "ab"))
    assert_identical(*(load_file(folder / name / "model/model.safetensors") for name in "ab"))


@pytest.mark.parametrize(("number", "margin"), list(enumerate(options("margin"))))
def test_a_saved_config_gives_the_same_weights(faces, tmp_path, number, margin):
    others = [names[number % len(names)] for names in map(options, ("optimizer", "schedule"))]
    extra = [margin, *others, "augmentation=jitter", "seed=5", "head.sample_rate=0.7"]
    runs_again_identically(settings(faces, tmp_path, *extra), tmp_path)


def test_a_saved_config_fine_tunes_the_same(faces, tmp_path):
    model = write_model(tmp_path / "größe=1", TINY)
    overrides = ["experiment=finetune", f"init_from={model}", f"data.root={faces}"]
    runs_again_identically([*overrides, "wandb.mode=disabled", "train.device=cpu"], tmp_path)


def test_a_released_config_opens_in_each_spelling_and_takes_overrides(fixtures, shown):
    (run,) = (fixtures / "run_0d1e592" / "stopped").iterdir()
    saved = yaml.safe_load((run / "config.yaml").read_text())
    found = shown("-cn", run / "config.yaml", "--cfg")
    for key, value in saved.items():
        assert found[key] == (found[key] | value if isinstance(value, dict) else value)
    assert shown("--config-path", run, "--config-name", "config", "--cfg") == found
    assert shown("--config-dir", run, "-cn", "config.yaml", "--cfg") == found
    changed = shown("-cn", run / "config", "optimizer=lamb", "seed=3", "--cfg")
    lamb = asdict(compose_config(["optimizer=lamb"]).optimizer)
    assert changed == found | {"seed": 3, "optimizer": lamb}


@pytest.mark.parametrize(
    "text",
    [
        "defaults: [train, {override optimizer: adamw}, _self_]\noptimizer: {lr: 1e-3}\nseed: 2",
        "\ufeffoptimizer:\r\n  name: adamw\r\n  lr: 1e-3\r\n\r\nseed: 2\r\n",
    ],
)
def test_a_file_may_state_only_what_differs(tmp_path, shown, text):
    (tmp_path / "mine.yml").write_text(text)
    expected = shown("optimizer=adamw", "optimizer.lr=1e-3", "seed=2", "--cfg")
    assert shown("-cn", tmp_path / "mine.yml", "--cfg") == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("train: {epoch: 3}", "epoch"),
        ("optimizer: {name: sgd, betas: [0, 0]}", "betas"),
        ("seed: [", "cannot be read as YAML"),
        ("", "holds no settings"),
        ("defaults: [_self_]\nseed: 1", "Start that list with: - train"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, refused, text, expected):
    (tmp_path / "mine.yaml").write_text(text)
    assert expected in refused("-cn", tmp_path / "mine.yaml", "--cfg")


def test_cfg_in_hydras_spellings(shown, refused):
    assert "without a plus" in refused("+experiment=finetune")
    recipe = ["experiment=finetune", "init_from=there", "data.root=faces"]
    job = shown("--cfg", *recipe)
    assert job["name"] == "finetune"
    assert shown("-c", "job", "--resolve", *recipe) == shown(*recipe, "--cfg=job") == job
    assert list(shown("--cfg", "hydra")) == ["hydra"]
    assert shown("--cfg", "all", "--resolve").keys() == {"hydra", *job}
    assert shown("--cfg", "job", "-p", "teacher", *recipe)["model"] == "${init_from}"
    assert shown("--cfg", "job", "-p", "teacher", "--resolve", *recipe)["model"] == "there"


def test_hydras_folder_is_honoured_or_refused(shown, refused, monkeypatch):
    named = "hydra.run.dir=größe/${seed}-${hydra:runtime.choices.margin}"
    assert shown(named, "--cfg")["output_dir"] == "größe/0-arcface"
    assert "Give one of them" in refused("hydra.run.dir=a", "output_dir=b")
    assert "hydra.sweep.dir" in refused("hydra.run.dir=a", "-m")
    assert "relative paths" in refused("hydra.job.chdir=true")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "its own clock" in refused("hydra.run.dir=${now:%S}")
    assert "--nproc-per-node=N" in refused("-m", "hydra/launcher=joblib")


@pytest.mark.parametrize("start", ["", "defaults: [{override /optimizer: lamb}]\n"])
@pytest.mark.parametrize("mode", ["--cfg", "--multirun"])
def test_a_missing_package_line_is_named(tmp_path, refused, monkeypatch, start, mode):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "experiment").mkdir()
    (file := tmp_path / "experiment" / "mine.yaml").write_text(f"{start}seed: 3")
    message = refused("--config-dir", tmp_path, "experiment=mine", mode)
    assert f'{file} does not start with the line "# @package _global_"' in message


def test_an_agents_arguments_are_overrides(shown, monkeypatch):
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    found = shown("--optimizer=lamb", "--optimizer.lr=1e-05", "--head.fused=False", "--cfg=job")
    assert (found["optimizer"]["lr"], found["head"]["fused"]) == (1e-5, False)


def test_bash_completes_an_option(capsys, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    assert main(["-sc", "install=bash"]) == 0
    script = capsys.readouterr().out + (
        'export COMP_LINE="python train.py optimizer=l" COMP_CWORD=2\n'
        'hydra_bash_completion; echo "${COMPREPLY[@]}"'
    )
    environment = os.environ | {"PATH": f"{sys.exec_prefix}/bin:{os.environ['PATH']}"}
    found = subprocess.check_output(["bash", "-c", script], cwd=ROOT, env=environment, text=True)
    assert found.split() == ["optimizer=lamb"]
