import itertools
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import closing
from unittest import mock

import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from recognition.data import Augmentation, SyntheticDataset, TrainingBatches, open_dataset
from recognition.data.loading.sampler import sample_indices, uniform_draws
from recognition.data.loading.workers import map_in_workers, map_overlapping
from recognition.errors import InputError
from tests.data.makers import drawn, encoded, write_rec

EVERYTHING = Augmentation(
    affine=0.5, crop=0.5, low_resolution=0.5, blur=0.5, color=0.5, grey=0.5, erase=0.5
)


def take(count, dataset=None, start=0, **options):
    options = {"batch_size": 7, "image_size": 16, "augmentation": EVERYTHING, "seed": 1} | options
    batches = TrainingBatches(dataset or SyntheticDataset(20, 5, 16), **options)
    with closing(batches.starting_at(start)) as stream:
        return list(itertools.islice(stream, count))


def joined(batches):
    fields = ("images", "labels", "indices")
    return [torch.cat([getattr(batch, name) for batch in batches]).tolist() for name in fields]


def with_broken(folder, count, broken):
    good = encoded(drawn(0, (16, 16)))
    payloads = [good[:-40] if index in broken else good for index in range(count)]
    return open_dataset(write_rec(folder, list(range(count)), payloads))


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**62), st.integers(1, 3000), st.integers(0, 10**6))
def test_every_epoch_is_a_permutation(seed, size, epoch):
    indices = sample_indices(seed, size, np.arange(epoch * size, (epoch + 1) * size))
    assert sorted(indices) == list(range(size))


def test_the_order_is_evenly_random():
    epochs = sample_indices(0, 10, np.arange(200_000)).reshape(-1, 10)
    first_two = np.bincount(epochs[:, 0] * 10 + epochs[:, 1], minlength=100).reshape(10, 10)
    counts = first_two[~np.eye(10, dtype=bool)]
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < 140  # χ², 89 degrees: p = 0.0005
    size = 42_474_557
    indices = sample_indices(0, size, np.arange(10_000)) / size
    assert abs(indices.mean() - 0.5) < 0.01
    assert abs(np.corrcoef(indices[1:], indices[:-1])[0, 1]) < 0.04


def test_the_stream_is_stable_because_resuming_depends_on_it():
    assert sample_indices(0, 1000, np.arange(998, 1002)).tolist() == [774, 600, 91, 133]
    assert uniform_draws(0, "augmentation", np.array([5]), 2).round(6).tolist() == [
        [0.932153, 0.15911]
    ]


@pytest.mark.parametrize("flip", [0, 1])
def test_jpegs_that_are_decoded_in_place_equal_the_datasets(tmp_path, flip):
    payloads = [encoded(drawn(index, (17, 17))) for index in range(12)]
    payloads[3] = encoded(drawn(3, (17, 20)))
    payloads[5] = encoded(drawn(5, (17, 17)).convert("L"))
    payloads[7] = payloads[7][:-40]
    dataset = open_dataset(write_rec(tmp_path, list(range(12)), payloads))
    options = {"image_size": 17, "batch_size": 12, "max_unreadable_share": 1}
    with mock.patch.object(dataset, "describe", wraps=dataset.describe) as describe:
        batches = take(4, dataset, augmentation=Augmentation(flip=flip), **options)
    assert describe.call_count < 40  # Only the slow way describes an image.
    for batch in batches:
        expected = torch.stack([dataset.image(index, 17) for index in batch.indices.tolist()])
        assert torch.equal(batch.images, expected.flip(3) if flip else expected)
        assert batch.unreadable == [dataset.image_name(7)]


def test_batches_hold_the_datasets_images_and_drop_none():
    dataset = SyntheticDataset(5, 5, 16)
    images, labels, indices = joined(take(5, dataset, augmentation=Augmentation(flip=0)))
    assert all(sorted(indices[start : start + 5]) == [0, 1, 2, 3, 4] for start in range(0, 35, 5))
    assert labels == dataset.labels[indices].tolist()
    assert images == [dataset.image(index).tolist() for index in indices]


@pytest.mark.parametrize(("world_size", "workers"), [(1, 1), (1, 3), (3, 2), (8, 0)])
def test_samples_do_not_depend_on_ranks_workers_or_the_start(world_size, workers):
    per_rank = [
        take(12, start=2, rank=rank, world_size=world_size, workers=workers)
        for rank in range(world_size)
    ]
    assert joined([b for step in zip(*per_rank, strict=True) for b in step]) == joined(take(14)[2:])


def test_seeds_differ_and_global_generators_are_untouched():
    def states():
        legacy = np.random.get_state()  # noqa: NPY002
        return torch.get_rng_state().tolist(), legacy[1].tolist(), legacy[2], random.getstate()

    before = states()
    assert joined(take(2, workers=1)) != joined(take(2, seed=2))
    assert states() == before


def test_an_unreadable_image_is_replaced_alike_everywhere(tmp_path):
    dataset = with_broken(tmp_path, 140, {17})
    batches = take(20, dataset)
    assert [name for batch in batches for name in batch.unreadable] == ["17"]
    _, labels, indices = joined(batches)
    assert labels == indices
    assert set(indices) == set(range(140)) - {17}
    assert joined(take(20, dataset, workers=2)) == joined(batches)


@pytest.mark.parametrize("workers", [0, 2])
def test_too_many_unreadable_images_stop_the_run(tmp_path, workers):
    dataset = with_broken(tmp_path / "some", 100, {3, 4})
    with pytest.raises(InputError, match=r"2 of the \d+ images .* max_unreadable_share = 0.01"):
        take(15, dataset, workers=workers)
    assert len(take(45, dataset, workers=workers, max_unreadable_share=0.02)) == 45
    with pytest.raises(InputError, match=r"^200 images .* key \d at offset"):
        take(1, with_broken(tmp_path / "all", 2, {0, 1}), workers=workers)


def test_a_badly_damaged_large_set_stops_early(tmp_path):
    with pytest.raises(InputError, match="unreadable"):
        take(10, with_broken(tmp_path, 10_000, range(0, 10_000, 2)))


def test_workers_ignore_signals_and_end_when_closed():
    results = map_in_workers(lambda _: os.getpid(), range(100), 2)
    pids = {next(results), next(results)}
    for pid, number in itertools.product(
        pids, (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2)
    ):
        os.kill(pid, number)
    assert set(itertools.islice(results, 20)) == pids
    results.close()
    assert not any(map(psutil.pid_exists, pids))


def test_a_signal_at_the_moment_of_the_fork_is_ignored_too(monkeypatch):
    def fork_and_signal(fork=os.fork):
        pid = fork()
        if pid == 0:
            os.kill(os.getpid(), signal.SIGTERM)
        return pid

    monkeypatch.setattr(os, "fork", fork_and_signal)
    assert list(map_in_workers(abs, range(9), 2)) == list(range(9))


def test_a_dead_worker_is_replaced_once_at_each_task(tmp_path, caplog):
    def die_at_first(task):
        if task in (3, 4, 11) and not (mark := tmp_path / str(task)).exists():
            mark.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return task

    assert list(map_in_workers(die_at_first, range(20), 2)) == list(range(20))
    assert caplog.text.count("died of SIGKILL. Another takes its place") == 3
    with pytest.raises(InputError, match="died, and so did the one before"):
        list(map_in_workers(os._exit, range(4), 2))
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        list(map_in_workers(lambda task: 1 / task, range(4), 2))


def test_reads_overlap_only_on_slow_storage_and_keep_their_order():
    together = threading.Barrier(4, timeout=30)

    def slow_read(index):
        time.sleep(0.002)
        if index >= 36:
            together.wait()
        return index

    assert list(map_overlapping(slow_read, range(40))) == list(range(40))
    with mock.patch("time.perf_counter", time.thread_time):  # No read waits.
        readers = set(map_overlapping(lambda _: threading.get_ident(), range(100)))
    assert readers == {threading.get_ident()}
    with pytest.raises(ZeroDivisionError):
        list(map_overlapping(lambda index: time.sleep(0.002) or 1 / (index - 9), range(20)))


@pytest.mark.parametrize("ending", ["pass", "os.kill(os.getpid(), 9)"])
def test_busy_workers_do_not_outlive_their_parent(ending):
    program = (
        "import os, time; from recognition.data.loading.workers import map_in_workers\n"
        "results = map_in_workers(lambda k: time.sleep(k//2*600) or os.getpid(), range(9), 2)\n"
        f"print(next(results), next(results), flush=True); {ending}"
    )
    # This returns only when every holder of the output pipe is gone.
    output = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=120)
    pids = list(map(int, output.stdout.split()))
    assert len(pids) == 2

    def running(pid):
        try:
            return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(running, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.gpu
def test_batches_can_be_pinned():
    assert take(1, workers=1, pin_memory=True)[0].images.is_pinned()


def test_a_worker_holds_no_pipe_of_a_program_that_another_thread_runs():
    reading, writing = os.pipe()
    with closing(map_in_workers(abs, range(100), workers=1)) as results:
        next(results)
        os.close(writing)
        os.set_blocking(reading, False)
        assert os.read(reading, 1) == b""  # With a writer left, this would raise.
    os.close(reading)
