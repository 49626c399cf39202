import pytest
import torch
from PIL import Image
from torch.nn import functional

from recognition import load_model
from recognition.distributed import gather_rows
from recognition.train import compose_config
from recognition.training.build import build_trainer
from recognition.training.parts import build_dataset
from tests.cli.commands import succeed
from tests.drawn_faces import naive_features, unit, write_model, write_people
from tests.training.runs import (
    assert_identical,
    checkpoint,
    metrics,
    refusal,
    run,
    saved_tensors,
    settings,
)


@pytest.fixture(scope="module")
def trained(faces, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    run(settings(faces, folder))
    return folder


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
