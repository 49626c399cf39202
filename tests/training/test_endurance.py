"""Whatever goes wrong beside the weights, the run is saved, and is told as it is."""

import errno
import json
import os
import shutil
import signal
import threading
import time
from dataclasses import replace
from unittest import mock

import psutil
import pytest

from recognition import InputError, load_model
from recognition.data import open_dataset
from recognition.data.files import ImageFiles
from recognition.distributed import rank, world_size
from recognition.jobs.composition import compose_config
from recognition.jobs.endings import FILE_VARIABLE, Ending, latest_ending
from recognition.jobs.job import run_job as train
from recognition.runs import checkpoints as store
from recognition.runs.checkpoint_files import Snapshot
from recognition.training import build as parts
from recognition.training import loop
from recognition.training.step.trainer import Trainer
from tests.drawn_faces import draw, write_people
from tests.training.runs import (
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


def outcome(overrides, event=None, step=4, lag=0, everywhere=False):
    """The status or the error. `event` happens on the last rank, as it launches `step` + 1."""
    launch, build = Trainer.launch, parts.build_step_settings

    def eventful(trainer, *arguments):
        if event and trainer.steps_done == step and (everywhere or rank() == world_size() - 1):
            event()
        return launch(trainer, *arguments)

    def lagging(*arguments):
        return replace(build(*arguments), lag=lag)

    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests may run under nohup.
    with (
        mock.patch.object(Trainer, "launch", eventful),
        mock.patch.object(parts, "build_step_settings", lagging),
        mock.patch.object(ImageFiles, "encoded", ImageFiles.encoded),  # An event may replace it.
    ):
        try:
            return train(compose_config(overrides))
        except InputError as error:
            return str(error)


def assert_ends_as_if_never_stopped(ranks, size, faces, folder, *extra):
    whole = folder.with_name("whole")
    for own in (folder, whole):
        ranks(size, run, settings(faces, own, *extra))
    assert_identical(saved_tensors(checkpoint(folder, 12)), saved_tensors(checkpoint(whole, 12)))
    assert untimed(metrics(folder)) == untimed(metrics(whole))


def hang_up():
    os.kill(os.getpid(), signal.SIGHUP)


def lose_the_data():
    ImageFiles.encoded = mock.Mock(side_effect=InputError("It has vanished."))


def stall():
    ImageFiles.encoded = lambda *_: threading.Event().wait()


def stall_and_terminate():
    def terminate_and_stall(*_):
        os.kill(os.getpid(), signal.SIGTERM)
        threading.Event().wait()

    ImageFiles.encoded = terminate_and_stall


def kill_the_workers():
    for child in psutil.Process().children():
        child.kill()


@pytest.mark.parametrize(
    ("size", "event", "step", "lag", "expected", "saved"),
    [
        (2, hang_up, 4, 0, 129, 5),
        (2, hang_up, 4, 1, 129, 6),
        (2, lose_the_data, 3, 0, "It has vanished.\nStep 4 is saved", 4),
        (2, lose_the_data, 1, 1, "It has vanished.\nStep 2 is saved", 2),
        (1, stall_and_terminate, 4, 0, 143, 5),
        (1, stall, 4, 1, "No batch came", 5),
    ],
)
def test_the_run_saves_and_then_ends_as_if_never_stopped(
    ranks, faces, tmp_path, size, event, step, lag, expected, saved
):
    folder, extra = tmp_path / "run", ["margin=adaface", "optimizer=lamb", "log.every_steps=4"]
    patience = ["train.timeout_seconds=4"] if event is stall else []
    for found in ranks(size, outcome, settings(faces, folder, *extra, *patience), event, step, lag):
        assert found == expected or expected in found
    assert checkpoint_steps(folder) == [saved]
    assert_ends_as_if_never_stopped(ranks, size, faces, folder, *extra)


def test_killed_loader_workers_are_replaced(ranks, faces, tmp_path):
    overrides = settings(faces, tmp_path / "run", "data.workers=1")
    assert ranks(2, outcome, overrides, kill_the_workers, 2) == [0, 0]
    assert_ends_as_if_never_stopped(ranks, 2, faces, tmp_path / "run")


def freeze_the_workers():
    children = psutil.Process().children()
    for child in children:
        child.suspend()
    os.kill(os.getpid(), signal.SIGTERM)


def outcome_with_a_stuck_worker(overrides):
    return outcome(overrides, freeze_the_workers), len(psutil.Process().children())


def test_a_stuck_worker_does_not_keep_a_run_from_stopping(ranks, faces, tmp_path):
    overrides = settings(faces, tmp_path, "data.workers=1", "train.max_steps=1000")
    assert ranks(1, outcome_with_a_stuck_worker, overrides) == [(143, 0)]
    assert 5 <= checkpoint_steps(tmp_path)[0] <= 11


def run_with_a_held_save(overrides):
    """The save of step 4 starts to write only once training has passed step 7."""
    write, passed = Snapshot.write, threading.Event()

    def held(snapshot, *arguments):
        assert passed.wait(60)
        return write(snapshot, *arguments)

    with mock.patch.object(Snapshot, "write", held):
        return outcome(overrides, passed.set, step=7, everywhere=True)


@pytest.mark.parametrize("size", [1, 2])
def test_a_background_save_holds_its_own_step_while_training_goes_on(ranks, faces, tmp_path, size):
    extra = ["checkpoint.every_steps=4", "checkpoint.keep=3", "optimizer=lamb", "margin=adaface"]
    assert not any(ranks(size, run_with_a_held_save, settings(faces, tmp_path / "a", *extra)))
    ranks(size, run, settings(faces, tmp_path / "b", *extra, "checkpoint.background=false"))
    for step in (4, 8, 12):
        found, expected = (checkpoint(tmp_path / own, step) for own in "ab")
        assert_identical(saved_tensors(found), saved_tensors(expected))
        windows = [
            json.loads((own / "manifest.json").read_text())["window"] for own in (found, expected)
        ]
        assert windows[0]["sums"] == windows[1]["sums"]


@pytest.mark.parametrize(("spare", "words"), [(2**40, "Saves go on in the"), (100, "will wait")])
def test_a_copy_that_does_not_fit_gives_direct_saves(faces, tmp_path, capsys, spare, words):
    write, threads = Snapshot.write, []

    def watched(*arguments):
        threads.append(threading.current_thread() is threading.main_thread())
        return write(*arguments)

    with (
        mock.patch("recognition.training.run.spare_host_memory", return_value=spare),
        mock.patch.object(Snapshot, "write", watched),
    ):
        run(settings(faces, tmp_path, "checkpoint.every_steps=4"))
    assert threads == [spare == 100, spare == 100, True]
    assert capsys.readouterr().out.count(words) == 1


def test_a_failure_after_the_save_does_not_call_the_step_lost(faces, tmp_path):
    full = OSError(errno.ENOSPC, "No space left on device", "the note")
    with mock.patch.object(store, "write_text_atomically", side_effect=full):
        message = refusal(settings(faces, tmp_path, "train.stop_after_steps=3"))
    assert message.startswith("the note could not be written")
    assert checkpoint_steps(tmp_path) == [3]


def test_training_on_outdates_what_the_launcher_was_told(faces, tmp_path, monkeypatch):
    monkeypatch.setenv(FILE_VARIABLE, str(file := tmp_path / "endings"))
    overrides = settings(faces, tmp_path / "run")
    assert outcome(overrides, hang_up) == 129
    assert latest_ending(file) is Ending.SAVED
    assert outcome(overrides, mock.Mock(side_effect=InputError("It died.")), 7) == "It died."
    assert latest_ending(file) is Ending.NONE_YET


def let_an_hour_pass():
    clock = time.monotonic
    loop.time = mock.Mock(monotonic=lambda: clock() + 3600)


def outcome_with_one_late_clock(overrides, lag):
    with mock.patch.object(loop, "time", time):
        return outcome(overrides, let_an_hour_pass, lag=lag)


@pytest.mark.parametrize("lag", [0, 1])
def test_one_ranks_clock_makes_all_save_by_time(ranks, faces, tmp_path, lag):
    extra = ["checkpoint.every_minutes=30", "checkpoint.keep=9", "log.every_steps=50"]
    assert ranks(2, outcome_with_one_late_clock, settings(faces, tmp_path, *extra), lag) == [0, 0]
    assert checkpoint_steps(tmp_path) == [6 + lag, 12]


def test_a_run_whose_checkpoints_are_away_does_not_start_again(faces, tmp_path):
    folder = tmp_path / "run"
    overrides = settings(faces, folder, "checkpoint.every_steps=3")
    run([*overrides, "train.stop_after_steps=5"])
    history = metrics(folder)
    (folder / "checkpoints").rename(tmp_path / "away")
    (folder / "checkpoints").mkdir()  # As a mount point looks without its volume.
    assert "has saved step 5, but" in refusal(overrides)
    assert metrics(folder) == history
    (tmp_path / "away").replace(folder / "checkpoints")
    run(overrides)


def test_a_run_that_died_before_its_first_save_starts_again_and_keeps_its_lines(faces, tmp_path):
    fault = mock.Mock(side_effect=InputError("It died."))
    assert outcome(settings(faces, tmp_path), fault) == "It died."
    history = (tmp_path / "metrics.jsonl").read_text()
    run(settings(faces, tmp_path, "seed=1"))
    assert (tmp_path / "metrics-attempt-1.jsonl").read_text() == history
    assert len(metrics(tmp_path)) == 6


@pytest.mark.parametrize("best", ["file", "folder", "link"])
def test_the_users_own_files_in_the_folder_stay(faces, unseen, tmp_path, capsys, best):
    names = [".lock", ".partial-notes", ".partial-best", ".partial-0123abcd-thesis.tex"]
    names += [
        "checkpoints/.partial-download",
        {"file": "best", "folder": "best/a", "link": "b"}[best],
    ]
    ours = [".partial-0123abcd-config.yaml", "checkpoints/.partial-step-00000007/part"]
    for name in names + ours:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    if best == "link":
        (tmp_path / "best").symlink_to("b")
    run(settings(faces, tmp_path, f"eval.sets=[{unseen}]", "eval.every_steps=4"))
    assert [(tmp_path / name).read_text() for name in names] == names
    assert best != "link" or (tmp_path / "best").read_text() == "b"
    assert not any((tmp_path / name).exists() for name in ours)
    assert capsys.readouterr().err.count("is not this run's link") == 1


def test_in_a_copied_run_best_moves_on(faces, unseen, tmp_path):
    extra = [f"eval.sets=[{unseen}]", "eval.every_steps=4"]
    scores = [{"eval/unseen/accuracy": score} for score in (0.5, 0.8, 0.6, 0.9)]
    with mock.patch("recognition.training.verification._values", side_effect=scores):
        run(settings(faces, tmp_path / "run", *extra, "train.stop_after_steps=5"))
        copy = shutil.copytree(tmp_path / "run", tmp_path / "copy", symlinks=False)
        run(settings(faces, copy, *extra))
    assert (copy / "best").resolve() == checkpoint(copy, 12)


@pytest.mark.parametrize("damage", ["empty", "cut", "undescribed"])
def test_a_damaged_final_model_is_written_again(trained, faces, tmp_path, capsys, damage):
    folder = shutil.copytree(trained, tmp_path / "run")
    weights = folder / "model" / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[: 100 if damage == "cut" else None])
    if damage == "empty":
        weights.unlink()
    if damage != "cut":
        weights.with_name("model.json").unlink()
    run(settings(faces, folder))
    assert "already finished" not in capsys.readouterr().out
    assert_identical(load_model(folder / "model").state_dict(), load_model(trained).state_dict())
    assert untimed(metrics(folder)) == untimed(metrics(trained))


def test_one_changed_image_is_noticed_on_resuming(tmp_path):
    faces = write_people(tmp_path / "faces", range(3), range(100))
    overrides = settings(faces, tmp_path / "run")
    run([*overrides, "train.stop_after_steps=1"])
    before = open_dataset(faces)
    path = faces / before.image_name(3)  # Not among the 256 of the fingerprint.
    fingerprint, original = before.fingerprint, path.read_bytes()
    draw(9, 0).save(path)
    assert open_dataset(faces).fingerprint == fingerprint
    assert "The data has changed" in refusal(overrides)
    path.write_bytes(original)
    run([*overrides, "train.stop_after_steps=2"])


def test_a_collapsed_model_is_a_failure_however_often_the_command_is_given(faces, tmp_path):
    extra = ["optimizer.weight_decay=5", "optimizer.lr=0.1", "optimizer.momentum=0"]
    overrides = settings(faces, tmp_path, *extra, "train.max_steps=120", "train.batch_size=8")
    assert all("has collapsed" in refusal(overrides) for _ in range(2))
    assert not (tmp_path / "model").exists()
