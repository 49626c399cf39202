"""Score all pairs of made-up embeddings, against their matrix product plus one pass over it.

The floor multiplies each pair once, in tiles that reuse one buffer, and takes each tile's maximum.
"""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.benchmark.measure import median_ratio, process_peak_bytes, seconds_of
from recognition.errors import check_range
from recognition.evaluation.protocols.all_pairs import all_pairs_outcome
from recognition.evaluation.report.comparison import compare

_ROWS, _COLUMNS = 512, 4096


@dataclass(frozen=True)
class PairsResult:
    pairs: int
    seconds: float
    floor_seconds: float
    time_ratio: float
    interval_seconds: float
    peak_gib: float  # of the whole process, intervals included


def measure_pairs(
    faces: int, per_person: int, dim: int, repeats: int
) -> Iterator[list[PairsResult]]:
    check_range("--per-person", per_person, at_least=2)
    check_range("--faces", faces, above=per_person)
    check_range("--dim", dim, at_least=2)
    generator, cpu = torch.Generator().manual_seed(0), torch.device("cpu")
    labels = torch.randperm(faces, generator=generator) // per_person
    # Weak looks, so that genuine scores lie among the impostors', where they cost the most.
    looks = 0.4 * torch.randn(faces // per_person + 1, dim, generator=generator)
    embeddings = functional.normalize(looks[labels] + torch.randn(faces, dim, generator=generator))
    ours, floors = [], []
    for _ in range(repeats):
        floors.append(seconds_of(lambda: _floor(embeddings), cpu))
        start = time.perf_counter()
        outcome = all_pairs_outcome(embeddings, labels.numpy())
        ours.append(time.perf_counter() - start)
    interval_seconds = seconds_of(lambda: compare({"model": outcome}), cpu)
    seconds, floor_seconds = np.median([ours, floors], axis=1).tolist()
    ratio, peak = median_ratio(ours, floors), process_peak_bytes() / 2**30
    pairs = outcome.details["pairs"]
    yield [PairsResult(pairs, seconds, floor_seconds, ratio, interval_seconds, peak)]


def _floor(embeddings: Tensor) -> None:
    buffer = torch.empty(_ROWS * _COLUMNS)
    for start in range(0, len(embeddings), _ROWS):
        rows = embeddings[start : start + _ROWS]
        for columns in embeddings[start:].split(_COLUMNS):
            out = buffer[: len(rows) * len(columns)].view(len(rows), -1)
            torch.mm(rows, columns.T, out=out).amax()
