import shutil

import pytest
import torch
from PIL import Image
from torch.nn import functional

from recognition import load_model
from recognition.distributed import gather_rows
from recognition.jobs.composition import compose_config
from recognition.models import Facts, open_model, save_model
from recognition.training.batches import build_dataset
from recognition.training.build import build_trainer
from tests.cli.commands import succeed
from tests.drawn_faces import (
    TINY,
    draw,
    naive_features,
    settled_backbone,
    unit,
    write_model,
    write_people,
)
from tests.training.runs import (
    assert_identical,
    checkpoint,
    metrics,
    refusal,
    run,
    saved_tensors,
    settings,
)


def first_state(overrides):
    config = compose_config(overrides)
    dataset = build_dataset(config.data, config.backbone["image_size"])
    trainer = build_trainer(config, dataset, torch.device("cpu"))
    return trainer.backbone.state_dict(), torch.cat(gather_rows(trainer.head.centers))


def test_known_names_keep_their_centres_and_new_ones_start_at_their_mean(ranks, trained, tmp_path):
    people = {"new": 70, "p005": 5, "p020": 20, "q": 71}
    faces = write_people(tmp_path / "faces", people, range(3))
    extra = [f"init_from={trained}", "head.init=mean_embedding"]
    weights, centers = ranks(2, first_state, settings(faces, tmp_path / "run", *extra))[0]
    assert_identical(weights, load_model(trained).state_dict())
    assert_identical(centers[1:3], saved_tensors(checkpoint(trained, 12))["rows/centers"][[5, 20]])
    for row, name in ((0, "new"), (3, "q")):
        pictures = [Image.open(path) for path in (faces / name).iterdir()]
        mean = torch.from_numpy(unit(naive_features(trained, pictures, flip=False)).mean(0))
        assert functional.cosine_similarity(centers[row].double(), mean, 0) > 0.99999


def test_centres_start_afresh_when_they_are_not_to_be_kept(faces, trained, tmp_path):
    overrides = settings(faces, tmp_path, f"init_from={trained}")
    weights, centers = first_state([*overrides, "head.keep_centers=false"])
    assert_identical(weights, load_model(trained).state_dict())
    assert_identical(centers, first_state(settings(faces, tmp_path))[1])
    assert not torch.equal(centers, first_state(overrides)[1])


def test_a_frozen_backbone_waits_while_the_head_trains(ranks, faces, trained, tmp_path):
    extra = [f"init_from={trained}", "train.freeze_backbone_steps=3", "checkpoint.every_steps=1"]
    ranks(2, run, settings(faces, tmp_path, *extra, "train.stop_after_steps=4"))
    start = load_model(trained).state_dict()
    assert_identical(load_model(checkpoint(tmp_path, 3)).state_dict(), start)
    assert not torch.equal(
        load_model(checkpoint(tmp_path, 4)).projection.weight, start["projection.weight"]
    )
    assert not torch.equal(
        saved_tensors(checkpoint(tmp_path, 3))["rows/centers"],
        saved_tensors(checkpoint(trained, 12))["rows/centers"],
    )


def test_an_arcface_torch_file_is_fine_tuned(faces, tmp_path):
    model = write_model(tmp_path / "model", {"name": "mobilefacenet"}, images=4)
    succeed("export", model, "--format", "arcface-torch", "--out", tmp_path / "model.pt")
    overrides = ["backbone=mobilefacenet", f"data.root={faces}", f"init_from={tmp_path}/model.pt"]
    overrides += ["train.compile=false"]  # It would take minutes.
    assert_identical(first_state(overrides)[0], load_model(model).state_dict())


def test_weights_of_another_shape_are_refused(faces, trained, tmp_path):
    message = refusal(settings(faces, tmp_path, f"init_from={trained}", "backbone.width=8"))
    assert message.startswith("init_from:")


def test_a_timm_backbone_starts_from_its_weights_and_ships_without_them(faces, tmp_path):
    timm = pytest.importorskip("timm")
    from safetensors.torch import save_file

    pretrained, file = timm.create_model("resnet10t").state_dict(), tmp_path / "timm.safetensors"
    save_file(pretrained, file)
    overrides = [
        *("backbone=timm", "backbone.model=resnet10t", f"backbone.pretrained={file}"),
        *("backbone.image_size=32", f"data.root={faces}", f"output_dir={tmp_path / 'run'}"),
        *("train.batch_size=8", "train.max_steps=2", "wandb.mode=disabled", "train.device=cpu"),
    ]
    weights = first_state(overrides)[0]
    (key,) = (key for key in weights if key.endswith("layer2.0.conv1.weight"))
    assert_identical(weights[key], pretrained["layer2.0.conv1.weight"])
    run([*overrides, "train.stop_after_steps=1"])
    file.unlink()
    run(overrides)
    assert metrics(tmp_path / "run")[-1]["step"] == 2
    assert load_model(tmp_path / "run")(torch.zeros(1, 3, 32, 32)).shape == (1, 512)


def test_the_architecture_is_the_models_and_the_run_resumes_without_it(
    faces, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    spec = {**TINY, "name": "shallow", "color_order": "BGR"}
    start = write_model(tmp_path / "start", spec)
    overrides = [f"init_from={start}", f"data.root={faces}", "backbone.dropout=0.25"]
    overrides += ["train.batch_size=8", "train.max_steps=2", "wandb.mode=disabled"]
    run([*overrides, "train.stop_after_steps=1"])
    shutil.rmtree(start)
    run(overrides)
    (folder,) = (tmp_path / "runs").iterdir()
    assert open_model(folder / "model").spec.items() >= {**spec, "dropout": 0.25}.items()


@pytest.mark.parametrize("old_comes_first", [True, False])
def test_the_old_set_keeps_its_centres_in_a_mix(ranks, faces, trained, tmp_path, old_comes_first):
    # Another person who has an old name.
    new = write_people(tmp_path / "new", {"p003": 70, "z": 71}, range(2))
    roots = f"[{faces},{new}]" if old_comes_first else f"[{new},{faces}]"
    centers = ranks(2, first_state, settings(roots, tmp_path / "run", f"init_from={trained}"))[0][1]
    saved = saved_tensors(checkpoint(trained, 12))["rows/centers"]
    old, others = centers.split([23, 2]) if old_comes_first else centers.split([2, 23])[::-1]
    assert_identical(old, saved)
    assert not (others[:, None] == saved).all(2).any()


def test_numbers_keep_their_centres_only_for_the_same_people(ranks, tmp_path):
    def numbered(name, first, shots):
        return write_people(tmp_path / name, {str(n): first + n for n in range(12)}, shots)

    run(settings(numbered("old", 0, range(4)), tmp_path / "run", "train.max_steps=40"))
    saved = saved_tensors(checkpoint(tmp_path / "run", 40))["rows/centers"]

    def kept(faces):
        overrides = settings(faces, tmp_path / "next", f"init_from={tmp_path / 'run'}")
        return int((ranks(2, first_state, overrides)[0][1] == saved).all(1).sum())

    assert kept(tmp_path / "old") == kept(numbered("grown", 0, range(6))) == 12
    assert kept(numbered("strangers", 100, range(4))) == 0


def test_a_run_that_only_harms_keeps_step_0_as_best_and_says_so(
    faces, unseen, trained, tmp_path, capsys
):
    ruin = ["optimizer.lr=1000", "train.clip_norm=null", "train.max_steps=4", "checkpoint.keep=1"]
    overrides = settings(faces, tmp_path, f"init_from={trained}", f"eval.sets=[{unseen}]", *ruin)
    run([*overrides, "train.stop_after_steps=2"])
    assert "has collapsed" in refusal(overrides)
    first, last = (metrics(tmp_path)[at]["eval/unseen/accuracy"] for at in (0, -1))
    assert last < first
    printed = "".join(capsys.readouterr())
    assert f"ends worse than it began on unseen: its accuracy fell from {first:.2%}" in printed
    assert_identical(load_model(tmp_path / "best").state_dict(), load_model(trained).state_dict())


def test_the_final_and_the_best_model_have_the_thresholds_of_their_weights(faces, unseen, tmp_path):
    steps = ["eval.every_steps=4", "checkpoint.every_steps=4"]
    run(settings(faces, tmp_path, f"eval.sets=[{unseen}]", *steps))
    for name in ("model", "best"):
        succeed("import", tmp_path / name, tmp_path / f"{name}.again", "--calibrate", unseen)
        stored, again = (
            open_model(tmp_path / own).facts.thresholds for own in (name, f"{name}.again")
        )
        expected = {own.far: own.cosine for own in again if own.mirror}
        assert {own.far: own.cosine for own in stored} == pytest.approx(expected, abs=2e-3)


def test_a_licence_binds_whatever_is_made_from_its_model(faces, tmp_path):
    for name, licence in (("start", "cc-by-nc-4.0"), ("teacher", "apache-2.0")):
        (tmp_path / name).mkdir()
        save_model(tmp_path / name, settled_backbone(TINY), TINY, Facts(licence=licence))
    overrides = settings(faces, tmp_path / "run", "backbone.embedding_dim=48", "train.max_steps=2")
    overrides += [f"init_from={tmp_path}/start", f"teacher.model={tmp_path}/teacher"]
    run([*overrides, "train.stop_after_steps=1"])
    shutil.rmtree(tmp_path / "start")
    for _ in ("the checkpoint", "the final model"):
        assert open_model(tmp_path / "run").facts.licence == "cc-by-nc-4.0; apache-2.0"
        run(overrides)


def test_fine_tuning_refuses_whole_photographs(trained, tmp_path):
    people = write_people(tmp_path / "people", range(3), range(6))
    draw(0, 0, size=250).save(people / "p000" / "0.png")
    overrides = settings(people, tmp_path / "run", f"init_from={trained}", "train.max_steps=1")
    assert "p000/0.png is 250×250" in refusal(overrides)
    run([*overrides, "data.aligned=true"])


@pytest.mark.parametrize(
    ("name", "first", "is_shared"),
    [("p{:03}", 0, True), ("{:05}", 0, True), ("id{:02}", 0, True), ("{}", 100, False)],
    ids=["names", "numbers", "places", "strangers"],
)
def test_people_who_are_in_the_teachers_data_too_start_at_those_faces(
    ranks, tmp_path, name, first, is_shared
):
    model, people = write_model(tmp_path / "model"), range(12)
    theirs = {(name if name[0] == "p" else "{}").format(n): n for n in people}
    familiar = write_people(tmp_path / "familiar", theirs, range(2))
    hard = write_people(tmp_path / "hard", {name.format(n): first + n for n in people}, [5], 1.0)
    extra = ["experiment=finetune", f"init_from={model}", f"teacher.data={familiar}"]
    overrides = settings(hard, tmp_path / "run", *extra, "backbone.embedding_dim=48")
    centers = ranks(2, first_state, overrides)[0][1]
    for person, center in enumerate(centers):
        pictures = (
            [draw(person, 0), draw(person, 1)] if is_shared else [draw(first + person, 5, 1.0)]
        )
        mean = torch.from_numpy(unit(naive_features(model, pictures, flip=False)).mean(0))
        assert functional.cosine_similarity(center.double(), mean, 0) > 0.99999
