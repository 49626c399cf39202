import re
import subprocess
import sys
from dataclasses import asdict, replace

import pytest
import torch

from recognition import InputError, PartialFC
from recognition.config import as_yaml, must_match
from recognition.jobs import config_folder
from recognition.jobs.composition import Composer, compose_config
from recognition.runs.migration import default_output_dir
from recognition.train import main
from recognition.training import build as parts
from tests.drawn_faces import TINY, write_model
from tests.training.runs import ROOT, checkpoint_steps, metrics, refusal, run, settings

OPTIONS = sorted(f"{path.parent.name}={path.stem}" for path in config_folder().glob("*/*.yaml"))
EXPERIMENTS = [option for option in OPTIONS if option.startswith("experiment=")]
MARGINS = [option for option in OPTIONS if option.startswith("margin=")]


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_composes_and_is_checked(option):
    config = compose_config([option, "data.root=faces"])
    parts.build_margin(config.margin)
    assert parts.build_schedule(config.schedule, config.train, 10**6).total_steps > 1


@pytest.mark.parametrize(
    "option", {option.partition("=")[0]: option for option in OPTIONS}.values()
)
def test_a_misspelt_key_is_refused_in_every_group(option):
    with pytest.raises(InputError, match="is not a setting"):
        compose_config([option, "data.root=faces", f"{option.partition('=')[0]}.misspelt=1"])


@pytest.mark.parametrize("experiment", EXPERIMENTS)
def test_every_experiment_needs_only_its_inputs_and_takes_a_step(experiment, tmp_path):
    with pytest.raises(InputError, match=r"data\.root is not set"):
        compose_config([experiment]).check_can_train()
    assert f"experiment={compose_config([experiment, 'data.root=faces']).name}" == experiment
    scaled_down = ["backbone.image_size=27", "train.batch_size=4", "train.accumulate=1"]
    synthetic = ["data.synthetic_classes=50", "wandb.mode=disabled", "train.device=cpu"]
    keys = {"finetune": "init_from", "harden": "init_from", "distill": "teacher.model"}
    key = keys.get(experiment[11:])
    overrides = [
        experiment,
        # test_backbones.py has each one. Here a large one would only take time.
        *(["backbone=small"] if experiment[11:] not in ("small", *keys) else []),
        *scaled_down,
        *synthetic,
        "train.max_steps=1",
        f"output_dir={tmp_path}/run",
    ]
    if key:
        assert f"Set {key}" in refusal(overrides)
        overrides.append(f"{key}={write_model(tmp_path / 'model', {**TINY, 'image_size': 27})}")
    run(overrides)
    assert metrics(tmp_path / "run")[-1]["train/loss"] > 0


@pytest.mark.parametrize("margin", MARGINS)
def test_every_margin_learns_the_demos_people(margin, tmp_path):
    quick = ["backbone.image_size=32", "train.max_steps=60", "train.batch_size=32", "eval.sets=[]"]
    run([margin, *quick, "log.every_steps=10", "wandb.mode=disabled", f"output_dir={tmp_path}"])
    first, *_, last = metrics(tmp_path)
    assert first["train/accuracy"] < 0.85 < last["train/accuracy"]


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("head.sample_rat=0.1", "Did you mean head.sample_rate?"),
        ("+train.epoch=3", "Did you mean train.epochs?"),
        ("+epochs=3", "epochs is not a setting"),
        ("++optimizer.betas=[0.5,0.5]", "optimizer.betas is not a setting"),
        ("head.sample_rate=1.5", "head.sample_rate is 1.5"),
        ("optimizer.lr=fast", "optimizer.lr"),
        ("optimizer.lr=nan", "optimizer.lr is nan"),
        ("optimizer=adam", "adamw"),
        ("optimizer.name=muon", "optimizer.name"),
        ("backbone=resnet50", "iresnet50"),
        ("backbone.width=0", "width"),
        ("+backbone.depth=3", "depth"),
        ("margin.m=9", "margin"),
        ("margin=sphereface margin.m=4", "the margin rewards being wrong"),
        ("margin=sphereface margin.m=2", "the margin rewards being wrong"),
        ("margin=cosface margin.m=-0.35", "the margin rewards being wrong"),
        ("margin=cosface margin.m=35", "the margin is too large"),
        ("margin=adaface margin.m=4", "the margin is too large"),
        ("margin=elasticface margin.m=2", "the margin is too large"),
        ("margin=magface margin.max_margin=80", "the margin is too large"),
        ("head.scale=1", "head.scale is 1"),
        ("schedule.warmup_epochs=3", "schedule.warmup_epochs takes a run of at least 19 steps"),
        ("schedule=step schedule.milestones=[1,2000]", "schedule.milestones takes"),
        ("head.margin_warmup_steps=13", "head.margin_warmup_steps takes"),
        ("train.freeze_backbone_steps=13", "train.freeze_backbone_steps takes"),
        ("log.profile_steps=[13]", "log.profile_steps takes"),
        ("+margin.m4=1", "margin.m4"),
        ("margin.type=os.system", "subclass of recognition.Margin"),
        ("train.precision=fp8", "fp32"),
        ("train.accumulate=9", "train.batch_size is 16"),
        ("train.sync_batchnorm=true", "needs GPUs"),
        ("augmentation.flip=2", "augmentation.flip"),
        ("eval.sets=[no.bin]", str(ROOT / "no.bin")),
        ("data.root=nowhere", str(ROOT / "nowhere")),
        ("init_from=nothing", str(ROOT / "nothing")),
        ("checkpoint.best_metric=loss", "checkpoint.best_metric"),
    ],
)
def test_bad_settings_are_refused_before_the_first_step(
    faces, tmp_path, monkeypatch, override, expected
):
    monkeypatch.chdir(ROOT)
    assert expected in refusal(settings(faces, tmp_path, *override.split()))
    assert not checkpoint_steps(tmp_path)
    assert not (tmp_path / "metrics.jsonl").exists()


@pytest.mark.parametrize(
    "overrides",
    [
        "train.epochs=1e308",
        "schedule.warmup_epochs=1e308",
        "schedule=step schedule.milestones=[1e308]",
        "head.logit_budget_mb=1e308",
        f"eval.batch_size={10**30}",
        "margin=magface margin.max_norm=1e308",
        "optimizer=muon optimizer.lr=1e308",
        *(f"{key}={'9' * 400}" for key in ("train.max_steps", "optimizer.lr", "margin.m")),
    ],
    ids=lambda overrides: overrides[:40],
)
def test_a_number_that_would_overflow_is_refused_by_name(faces, tmp_path, overrides):
    *_, last = overrides = overrides.split()
    assert last.partition("=")[0] in refusal(settings(faces, tmp_path, *overrides))


@pytest.mark.parametrize(
    ("override", "warning"),
    [
        ("data.synthetic_classes=9", "give data=synthetic"),
        ("train.timeout_seconds=1e308", None),
    ],
)
def test_a_setting_that_misleads_gives_a_warning(faces, tmp_path, capsys, override, warning):
    run(settings(faces, tmp_path, "train.max_steps=2", override))
    found = capsys.readouterr().err
    assert warning in found if warning else not found


def test_paths_need_no_quotes():
    config = compose_config(["data.root=/größe/a=b (1)", "eval.sets=[lfw=/x y/顔.bin,b.bin]"])
    assert config.data.root == "/größe/a=b (1)"
    assert config.eval.sets == ["lfw=/x y/顔.bin", "b.bin"]


def test_the_default_folder_keeps_its_name():
    """With another name, the same command would start again after an upgrade, and not resume."""

    def folder(*overrides):
        settings = must_match(asdict(compose_config([*overrides, "margin.straight_through=false"])))
        return default_output_dir("default", settings).name

    assert folder() == folder("log.every_steps=3", "data.workers=4") == "default-6f862857"
    assert folder("seed=1") != folder()


def test_the_head_follows_the_optimizer_unless_told_otherwise():
    config = compose_config(["optimizer=lamb", "optimizer.lr=0.5", "head.weight_decay=0"])
    optimizer = parts.build_center_optimizer(config.optimizer, config.head, PartialFC(4, 4))
    assert (optimizer.defaults["lr"], optimizer.defaults["weight_decay"]) == (0.5, 0)


def test_help_does_not_wait_for_pytorch():
    for command in (["train.py"], ["-m", "recognition"], ["-m", "recognition.benchmark"]):
        arguments = [sys.executable, "-X", "importtime", *command, "--help"]
        result = subprocess.run(arguments, cwd=ROOT, capture_output=True, text=True, check=True)
        assert "usage:" in result.stdout
        assert not re.search(r"\| +torch$", result.stderr, re.M)


@pytest.mark.parametrize("flag", ["--cfg", "--cfg job"])
def test_cfg_prints_the_settings(capsys, flag):
    assert main([*flag.split(), "optimizer.lr=0.25"]) == 0
    assert "lr: 0.25" in capsys.readouterr().out


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_gpu_trains_and_its_checkpoint_resumes_on_a_cpu(faces, tmp_path, precision):
    overrides = settings(faces, tmp_path, f"train.precision={precision}", "train.max_steps=80")
    run([*overrides, "train.device=cuda", "train.stop_after_steps=70"])
    assert torch.cuda.max_memory_allocated() > 0
    run(overrides)
    assert metrics(tmp_path)[-1]["train/accuracy"] > 0.8


def test_the_published_recipes_have_their_sources_values():
    vit, adaface = (
        compose_config([f"experiment={name}", "data.root=faces"])
        for name in ("webface42m_vit_b", "ms1mv2_adaface_r50")
    )
    assert vit.train.clip_norm == pytest.approx(5 / 12)
    assert (adaface.backbone["name"], adaface.backbone["dropout"]) == ("ir", 0.4)
    assert (adaface.optimizer.decay_vectors, adaface.train.batch_size) == (False, 512)


@pytest.mark.parametrize(
    "line",
    [
        "small optimizer=adamw",
        "small optimizer=adamw optimizer.lr=0.5",
        "small augmentation=flip",
        "glint360k_r100 margin=sphereface",
        "glint360k_r100 margin=combined",
        "ms1mv2_adaface_r50 schedule=cosine",
        "distill backbone=iresnet18",
    ],
)
def test_a_recipes_values_do_not_leak_into_an_option_that_replaces_theirs(line):
    name, *typed = line.split()
    recipe, group = [f"experiment={name}", "data.root=faces"], typed[0].partition("=")[0]
    found, plain = (asdict(compose_config(own)) for own in ([*recipe, *typed], typed))
    assert found == asdict(compose_config(recipe)) | {group: plain[group]}


def test_naming_a_recipes_own_option_keeps_its_values():
    assert (
        compose_config(["experiment=glint360k_r100", "margin=cosface", "data.root=a"]).margin["m"]
        == 0.4
    )


@pytest.mark.parametrize("path", ["a${b}", "a\\${b}", "a\\b${", "${oc.env:HOME}"])
def test_saved_settings_read_back_whatever_their_paths_hold(tmp_path, path):
    config = compose_config([])
    data, verifying = replace(config.data, root=path), replace(config.eval, sets=[path])
    config = replace(config, data=data, eval=verifying)
    (tmp_path / "config.yaml").write_text(as_yaml(config))
    assert Composer.find(str(tmp_path / "config.yaml"), None).single_run([])[0] == config
