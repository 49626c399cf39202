import errno
import json
import os
import shutil
from dataclasses import replace
from unittest import mock

import pytest
import torch

from recognition import load_model
from recognition.distributed import rank
from recognition.jobs.composition import compose_config
from recognition.jobs.job import run_job
from recognition.runs import checkpoint_files as checkpoint_format
from recognition.runs.checkpoint_files import CheckpointReader
from recognition.runs.checkpoints import Checkpoints
from recognition.runs.claiming import RunPlace
from recognition.runs.folder import RunFolder
from recognition.training.batches import build_dataset
from recognition.training.build import build_trainer
from recognition.training.state import RunState
from recognition.training.step.trainer import Trainer
from tests.drawn_faces import write_bitmaps, write_people
from tests.training.runs import (
    TINY_NET,
    assert_identical,
    checkpoint,
    checkpoint_steps,
    metrics,
    refusal,
    run,
    saved_tensors,
    settings,
    untimed,
)

RANDOM = ["head.sample_rate=0.6", "augmentation=jitter", "backbone.dropout=0.3", "data.workers=1"]


@pytest.mark.parametrize(
    ("size", "extra"),
    [
        (2, ["optimizer=sgd"]),
        (2, ["optimizer=muon", "train.freeze_backbone_steps=2"]),
        (2, ["optimizer=lamb", "margin=adaface"]),
        (3, ["pace=fast", "optimizer=lamb", "train.freeze_backbone_steps=1"]),
        (3, ["optimizer=adamw", "margin=curricularface", "train.accumulate=2"]),
        (1, ["optimizer=lamb", "margin=elasticface", "train.precision=fp16"]),
        (1, ["head.state_dtype=bf16", "head.sub_centers=2", "train.freeze_backbone_steps=3"]),
    ],
)
def test_a_run_stopped_at_every_step_ends_bit_identical(
    ranks, faces, unseen, tmp_path, size, extra
):
    extra = [*RANDOM, *extra, "train.max_steps=6", f"eval.sets=[{unseen}]", "eval.every_steps=3"]
    whole, stopped = tmp_path / "whole", tmp_path / "stopped"
    ranks(size, run, settings(faces, whole, *extra))
    config = compose_config(settings(faces, stopped, *extra))  # Once, as Hydra is slow.
    for step in range(1, 7):
        config = replace(config, train=replace(config.train, stop_after_steps=step))
        assert ranks(size, run_job, config) == [0] * size
        assert checkpoint_steps(stopped)[-1] == step
    assert_identical(saved_tensors(checkpoint(stopped, 6)), saved_tensors(checkpoint(whole, 6)))
    assert_identical(load_model(stopped).state_dict(), load_model(whole).state_dict())
    assert untimed(metrics(stopped)) == untimed(metrics(whole))
    assert [line["step"] for line in metrics(stopped)] == [0, 2, 3, 4, 6]
    assert (stopped / "best").readlink() == (whole / "best").readlink()


def watched_run(overrides):
    """This rank's rows as its first step finds them, and its samples in each step."""
    rows, batches, step = {}, [], Trainer.launch

    def watch(trainer, batch, *more):
        if not batches:
            own = {"centers": trainer.head.centers, **trainer.center_optimizer.row_state}
            rows.update({f"rows/{key}": value.clone() for key, value in own.items()})
        batches.append((batch.images.clone(), batch.labels.clone()))
        return step(trainer, batch, *more)

    with (
        mock.patch.object(Trainer, "launch", watch),
        mock.patch.object(checkpoint_format, "BLOCK_BYTES", 1000),
    ):
        run(overrides)
    return rows, batches


def global_batches(results):
    steps = zip(*(batches for _, batches in results), strict=True)
    return [[torch.cat(part) for part in zip(*step, strict=True)] for step in steps]


@pytest.mark.parametrize("size", [1, 3])
def test_two_ranks_resume_on_another_number(ranks, faces, tmp_path, size):
    extra = [*RANDOM, "optimizer=lamb"]
    whole = ranks(2, watched_run, settings(faces, tmp_path / "whole", *extra))
    ranks(2, watched_run, settings(faces, tmp_path / "run", *extra, "train.stop_after_steps=4"))
    assert len(list(checkpoint(tmp_path / "run", 4).glob("centers-*"))) > 3
    saved = saved_tensors(checkpoint(tmp_path / "run", 4))

    resumed = ranks(size, watched_run, settings(faces, tmp_path / "run", *extra))
    assert len(resumed[0][0]) == 4
    for key in resumed[0][0]:
        assert_identical(torch.cat([rows[key] for rows, _ in resumed]), saved[key])
    assert_identical(global_batches(resumed), global_batches(whole)[4:])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


DAMAGE = {
    "flipped": flip_a_bit,
    "cut": lambda path: path.write_bytes(path.read_bytes()[:40]),
    "missing": lambda path: path.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_damage_to_any_file_falls_back_to_the_checkpoint_before(faces, tmp_path, capsys, damage):
    extra = ["checkpoint.every_steps=2", "train.max_steps=6"]
    run(settings(faces, tmp_path / "whole", *extra))
    run(settings(faces, tmp_path / "stopped", *extra, "train.stop_after_steps=4"))
    names = [path.name for path in checkpoint(tmp_path / "stopped", 4).iterdir()]
    assert len(names) == 6
    config = compose_config(settings(faces, tmp_path, *extra))
    for name in names:
        copy = shutil.copytree(tmp_path / "stopped", tmp_path / name)
        DAMAGE[damage](checkpoint(copy, 4) / name)
        capsys.readouterr()
        config = replace(config, output_dir=str(copy))
        assert run_job(config) == 0
        shown = capsys.readouterr()
        assert "Resuming from step 2." in shown.out
        assert name in shown.err
        assert_identical(
            saved_tensors(checkpoint(copy, 6)), saved_tensors(checkpoint(tmp_path / "whole", 6))
        )
        assert [line["step"] for line in metrics(copy)] == [2, 4, 6]


def test_damage_that_only_one_rank_reads_sends_all_back(ranks, faces, tmp_path):
    extra = ["checkpoint.every_steps=2", "train.max_steps=6"]
    ranks(2, run, settings(faces, tmp_path, *extra))
    expected = saved_tensors(checkpoint(tmp_path, 6))
    shutil.rmtree(tmp_path / "model")
    flip_a_bit(max(checkpoint(tmp_path, 6).glob("centers-*")))
    ranks(2, run, settings(faces, tmp_path, *extra))
    assert_identical(saved_tensors(checkpoint(tmp_path, 6)), expected)


def test_a_run_with_only_damaged_checkpoints_is_not_started_afresh(faces, tmp_path):
    run(settings(faces, tmp_path, "train.stop_after_steps=2"))
    flip_a_bit(checkpoint(tmp_path, 2) / "trainer.safetensors")
    assert "Every checkpoint" in refusal(settings(faces, tmp_path))
    assert checkpoint_steps(tmp_path) == [2]


def test_other_settings_or_data_are_refused_with_the_difference(ranks, faces, tmp_path):
    folder, moved = tmp_path / "run", shutil.copytree(faces, tmp_path / "moved")
    run(settings(faces, folder, "train.stop_after_steps=2"))
    for message in ranks(2, refusal, settings(faces, folder, "optimizer.lr=0.3")):
        assert "optimizer.lr: 0.04 in the checkpoint, 0.3 now" in message

    run(settings(moved, folder, "train.stop_after_steps=3", "train.accumulate=2"))
    assert checkpoint_steps(folder) == [2, 3]
    (moved / "p003").rename(moved / "someone else")
    assert "data (fingerprint" in refusal(settings(moved, folder))
    write_people(moved, [40], range(4))
    assert "data (identities): 23 in the checkpoint, 24 now" in refusal(settings(moved, folder))


def test_a_finished_run_says_so_and_changes_nothing(faces, tmp_path, capsys):
    run(settings(faces, tmp_path))
    before = metrics(tmp_path)
    run(settings(faces, tmp_path))
    assert "already finished" in capsys.readouterr().out
    assert metrics(tmp_path) == before


def test_a_folder_with_someone_elses_files_is_not_overwritten(faces, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: true\n")
    assert "config.yaml exists" in refusal(settings(faces, tmp_path))
    assert (tmp_path / "config.yaml").read_text() == "mine: true\n"


def impatient_refusal(overrides_by_rank):
    with mock.patch("recognition.runs.claiming._PATIENCE_SECONDS", 0.2):
        return refusal(overrides_by_rank[torch.distributed.get_rank()])


def test_a_second_job_in_the_folder_is_refused(ranks, faces, tmp_path):
    with RunPlace(tmp_path).claimed():
        messages = ranks(2, impatient_refusal, 2 * [settings(faces, tmp_path)])
    assert all(f"Another job (process {os.getpid()} on" in message for message in messages)


def test_a_file_system_without_locks_has_the_lease(faces, tmp_path):
    with mock.patch("fcntl.flock", side_effect=OSError(errno.ENOSYS, "Not implemented")):
        run(settings(faces, tmp_path, "train.max_steps=1"))
    assert checkpoint_steps(tmp_path) == [1]


def test_a_folder_that_a_rank_cannot_see_is_refused(ranks, faces, tmp_path):
    messages = ranks(2, impatient_refusal, [settings(faces, tmp_path / own) for own in "ab"])
    assert all("all hosts share" in message for message in messages)


@pytest.mark.parametrize(
    "override",
    [
        *("seed=1", "checkpoint.background=false", "checkpoint.every_minutes=5"),
        *("eval.batch_size=7", "checkpoint.best_metric=eval/unseen/eer", "loss.weight=2"),
        *("train.channels_last=false", "eval.sets=[]"),
    ],
)
def test_ranks_with_different_commands_are_refused(ranks, faces, unseen, tmp_path, override):
    common = settings(faces, tmp_path, f"eval.sets=[{unseen}]")
    for message in ranks(2, impatient_refusal, [common, [*common, override]]):
        assert message.startswith(override.partition("=")[0])
        assert "Give every host the same command" in message


def run_own_command(commands):
    run(commands[rank()])


def test_a_host_may_have_its_own_copy_of_the_data_and_its_own_resources(ranks, faces, tmp_path):
    copy = shutil.copytree(faces, tmp_path / "copy")
    own = ["data.workers=1", "head.logit_budget_mb=1", "head.fused=false"]
    commands = [settings(faces, tmp_path / "run"), settings(copy, tmp_path / "run", *own)]
    ranks(2, run_own_command, commands)
    assert checkpoint_steps(tmp_path / "run") == [12]


def test_the_newest_checkpoints_and_the_best_are_kept(faces, unseen, tmp_path):
    extra = [f"eval.sets=[{unseen}]", "eval.every_steps=2", "checkpoint.every_steps=1"]
    scores = [
        {f"eval/unseen/{key}": score for key in ("accuracy", "accuracy_std", "auc")}
        for score in (0.9, 0.6, 0.8, 0.7, 0.8, 0.5, 0.6)
    ]
    with mock.patch("recognition.training.verification._values", side_effect=scores):
        run(settings(faces, tmp_path, *extra, "checkpoint.keep=3"))
    assert checkpoint_steps(tmp_path) == [4, 10, 11, 12]
    assert (tmp_path / "best").resolve() == checkpoint(tmp_path, 4)


# tests/fixtures/checkpoint_v1 is step 3 of this run on two ranks.
VERSION_1 = [
    *TINY_NET,
    *("backbone.width=2", "backbone.image_size=16", "backbone.embedding_dim=4"),
    *("optimizer=lamb", "optimizer.lr=0.02", "optimizer.weight_decay=0.1", "margin=adaface"),
    *("train.batch_size=4", "train.max_steps=5"),
]


def test_a_version_1_checkpoint_opens_whole_and_resumes(fixtures, tmp_path, capsys):
    stored, folder = fixtures / "checkpoint_v1", tmp_path / "run"
    command = [*VERSION_1, f"data.root={write_bitmaps(tmp_path / 'f')}", f"output_dir={folder}"]
    config, saved = compose_config(command), saved_tensors(stored)
    trainer = build_trainer(config, build_dataset(config.data, 16), torch.device("cpu"))
    RunState(trainer, config.backbone).read(CheckpointReader(stored))
    loaded = trainer.backbone.state_dict() | {"rows/centers": trainer.head.centers}
    loaded |= {f"rows/{key}": rows for key, rows in trainer.center_optimizer.row_state.items()}
    loaded |= {f"margin/{key}": own for key, own in trainer.head.margin.state_dict().items()}
    for name, parameter in trainer.backbone.named_parameters():
        state = trainer.optimizer.state.get(parameter, {})
        loaded |= {f"optimizer/{name}/{key}": own for key, own in state.items()}
    torch.testing.assert_close(loaded, saved, rtol=0, atol=0, check_dtype=False)

    shutil.copytree(stored, checkpoint(folder, 3))
    run(command)
    assert "Resuming from step 3." in capsys.readouterr().out
    assert checkpoint_steps(folder) == [3, 5]


def test_any_named_object_is_saved_and_restored(faces, tmp_path):
    config = compose_config(settings(faces, tmp_path))
    trainer = build_trainer(config, build_dataset(config.data, 32), torch.device("cpu"))
    own, folder = mock.Mock(), RunFolder(tmp_path)
    own.state_dict.return_value = {"a/b": torch.tensor(3), "seen": [1, "x"]}
    folder.describe("", ["name"])
    (state := RunState(trainer, config.backbone)).add("mine", own)
    Checkpoints(folder, {}, keep=1).save(state)
    Checkpoints(folder, {}, keep=1).resume(state)
    own.load_state_dict.assert_called_once_with({"a/b": 3, "seen": [1, "x"]})


def test_a_checkpoint_from_a_later_release_asks_for_an_upgrade(faces, tmp_path):
    run(settings(faces, tmp_path, "train.stop_after_steps=2"))
    manifest = checkpoint(tmp_path, 2) / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    assert "Upgrade" in refusal(settings(faces, tmp_path))
