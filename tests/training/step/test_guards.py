import resource
from contextlib import closing
from unittest import mock

import pytest
import torch

from recognition import InputError
from recognition.distributed import rank
from recognition.jobs.composition import compose_config
from recognition.runs.checkpoint_files import Snapshot
from recognition.training.batches import build_batches, build_dataset
from recognition.training.build import build_trainer
from recognition.training.step.trainer import StopRequest
from tests.drawn_faces import write_people
from tests.training.runs import (
    assert_identical,
    checkpoint,
    checkpoint_steps,
    metrics,
    refusal,
    run,
    saved_tensors,
    settings,
)

CPU = torch.device("cpu")


def state_of(trainer):
    optimizer = [list(state.values()) for state in trainer.optimizer.state.values()]
    tensors = [
        *trainer.backbone.state_dict().values(),
        *trainer.head.buffers(),
        *trainer.center_optimizer.row_state.values(),
        *(value for values in optimizer for value in values),
    ]
    return [tensor.clone() for tensor in tensors]


def poison(backbone, where):
    if where == "loss":
        return backbone.stem.register_forward_hook(lambda _, __, output: output * torch.nan)
    return backbone.projection.weight.register_hook(lambda gradient: gradient + torch.inf)


def steps_with_poison_on_one_rank(overrides, where):
    config = compose_config(overrides)
    dataset = build_dataset(config.data, 32)
    trainer = build_trainer(config, dataset, CPU)
    with closing(build_batches(config, dataset, CPU).starting_at(0)) as batches:
        assert trainer.step(next(batches), StopRequest()).values
        before = state_of(trainer)
        hook = poison(trainer.backbone, where) if rank() == 1 else mock.Mock()
        assert not trainer.step(next(batches), StopRequest()).values
        assert_identical(state_of(trainer), before)

        hook.remove()
        assert trainer.step(next(batches), StopRequest()).values
        assert not torch.equal(state_of(trainer)[0], before[0])
        assert all(tensor.isfinite().all() for tensor in state_of(trainer))

        if rank() == 1:
            poison(trainer.backbone, where)
        for _ in range(2):
            trainer.step(next(batches), StopRequest())
        with pytest.raises(InputError, match=r"3 steps in a row.*lower optimizer\.lr"):
            trainer.step(next(batches), StopRequest())


@pytest.mark.parametrize("where", ["loss", "gradient"])
@pytest.mark.parametrize(
    "extra", [["margin=adaface"], ["optimizer=lamb", "margin=curricularface", "train.accumulate=2"]]
)
def test_one_ranks_non_finite_step_is_skipped_by_all(ranks, faces, tmp_path, where, extra):
    overrides = settings(faces, tmp_path, "train.max_skipped_steps=3", *extra)
    ranks(2, steps_with_poison_on_one_rank, overrides, where)


def test_fp16_finds_its_scale_without_counting_failures(faces, tmp_path):
    with mock.patch("recognition.training.step.guard._FIRST_SCALE", 2.0**20):
        extra = ["train.precision=fp16", "train.max_skipped_steps=1", "train.max_steps=24"]
        run(settings(faces, tmp_path, *extra))
    lines = metrics(tmp_path)
    skipped = sum(line["train/skipped_steps"] for line in lines)
    assert 2 < skipped < 20
    assert lines[-1]["train/loss_scale"] == 2.0 ** (20 - skipped)


def refusal_with_a_full_disk(overrides):
    write, limits = Snapshot.write, resource.getrlimit(resource.RLIMIT_FSIZE)

    def write_with_little_room(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (500 if rank() else limits[0], limits[1]))
        try:
            return write(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with mock.patch.object(Snapshot, "write", write_with_little_room):
        return refusal(overrides)


def test_a_full_disk_leaves_the_last_checkpoint_whole(ranks, faces, tmp_path):
    overrides = settings(faces, tmp_path, "checkpoint.keep=1", "checkpoint.every_steps=2")
    ranks(2, run, [*overrides, "train.stop_after_steps=2"])
    before = saved_tensors(checkpoint(tmp_path, 2))
    for message in ranks(2, refusal_with_a_full_disk, overrides):
        assert "/step-00000004 could not be written" in message
        assert "Free some space" in message
    assert list((tmp_path / "checkpoints").iterdir()) == [checkpoint(tmp_path, 2)]
    assert_identical(saved_tensors(checkpoint(tmp_path, 2)), before)
    ranks(2, run, overrides)
    assert checkpoint_steps(tmp_path) == [12]


def test_unreadable_images_are_counted_and_listed_for_exclusion(ranks, tmp_path):
    faces = write_people(tmp_path / "faces", range(8), range(4))
    (faces / "p002" / "1.png").write_bytes(b"not a picture")
    ranks(2, run, settings(faces, tmp_path / "run", "data.max_unreadable_share=0.2"))
    assert sum(line["train/unreadable_images"] for line in metrics(tmp_path / "run")) == 6
    run(settings(faces, tmp_path / "clean", f"data.exclude={tmp_path / 'run' / 'unreadable.txt'}"))
    assert sum(line["train/unreadable_images"] for line in metrics(tmp_path / "clean")) == 0


def test_a_head_too_large_for_memory_is_refused_before_it_is_made(tmp_path):
    with mock.patch("recognition.training.memory.capacity", return_value=2**30):
        message = refusal(
            ["data=synthetic", "data.synthetic_classes=2000000", f"output_dir={tmp_path}"]
        )
    assert "centres 977 MiB" in message
    assert "head.state_dtype=bf16" in message
