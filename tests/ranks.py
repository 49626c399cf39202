"""Real gloo processes that outlive a test, because importing PyTorch takes seconds."""

import functools
import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

TIMEOUT_SECONDS = 180


def _serve(connection, environment):
    os.environ.update(environment)
    import torch.distributed as dist

    while True:
        rendezvous, rank, size, call = connection.recv()
        try:
            dist.init_process_group(
                "gloo",
                init_method=f"file://{rendezvous}",
                rank=rank,
                world_size=size,
                timeout=timedelta(seconds=TIMEOUT_SECONDS),
            )
            function, args, kwargs = pickle.loads(call)
            reply = (True, pickle.dumps(function(*args, **kwargs)))
            dist.barrier()
        except BaseException:
            reply = (False, traceback.format_exc())
        if dist.is_initialized():
            dist.destroy_process_group()
        connection.send(reply)


def in_another_process(test):
    """For a test that signals its own process, which must never be pytest's."""

    @functools.wraps(test)
    def forked(*arguments, **fixtures):
        job = multiprocessing.get_context("fork").Process(
            target=test, args=arguments, kwargs=fixtures
        )
        job.start()
        job.join(TIMEOUT_SECONDS)
        job.kill()
        job.join()
        assert job.exitcode == 0

    return forked


class RankPool:
    def __init__(self, **environment):
        self._workers, self._environment = [], environment

    def run(self, size, function, *args, **kwargs):
        """The function's result on each rank. An exception or a hang on any rank fails the test."""
        context = multiprocessing.get_context("spawn")
        while len(self._workers) < size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._environment))
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        connections = [connection for _, connection in self._workers[:size]]
        call = pickle.dumps((function, args, kwargs))
        with tempfile.TemporaryDirectory() as folder:
            for rank, connection in enumerate(connections):
                connection.send((str(Path(folder, "rendezvous")), rank, size, call))
            replies = [self._reply(connection) for connection in connections]
        failures = [f"rank {rank}: {text}" for rank, (ok, text) in enumerate(replies) if not ok]
        if failures:
            self.close()
            raise AssertionError("\n".join(failures))
        return [pickle.loads(result) for _, result in replies]

    @staticmethod
    def _reply(connection):
        try:
            return connection.recv() if connection.poll(TIMEOUT_SECONDS) else (False, "it hangs")
        except EOFError:
            return False, "it died"

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []
