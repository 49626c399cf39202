"""Choosing the protocol for whatever a user names as a set."""

from pathlib import Path

from recognition.evaluation.metrics.outcome import Benchmark
from recognition.evaluation.protocols.ijb import is_ijb, open_ijb
from recognition.evaluation.protocols.pair_verification import PairBenchmark, open_checked_pairs


def open_benchmark(source: str, images: str | None = None) -> Benchmark:
    """`images` is the folder of a pair list's images, if they are not near it."""
    folder = Path(source).expanduser().absolute()
    if is_ijb(folder):
        return open_ijb(folder)
    return PairBenchmark(open_checked_pairs(source, images))
