"""Scoring all pairs, searching and clustering, on made-up embeddings.

The floor multiplies each pair once, in tiles that reuse one buffer, and takes each tile's maximum.
"""

import statistics
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.benchmark.measure import (
    Row,
    in_new_process,
    median_ratio,
    process_peak_bytes,
    timed,
)
from recognition.curation.cluster import cluster
from recognition.curation.judging.judge import judge
from recognition.curation.store import face_records
from recognition.errors import check_range
from recognition.evaluation.protocols.all_pairs import all_pairs_outcome
from recognition.evaluation.report.comparison import compare
from recognition.inference.neighbours import neighbours

_ROWS, _COLUMNS = 512, 4096
DIMENSION, PROBES, THRESHOLD = 512, 1000, 0.35


def measure_pairs(faces: int, per_person: int, dim: int, repeats: int) -> Iterator[list[Row]]:
    check_range("--per-person", per_person, at_least=2)
    check_range("--faces", faces, above=per_person)
    check_range("--dim", dim, at_least=2)
    generator = torch.Generator().manual_seed(0)
    labels = torch.randperm(faces, generator=generator) // per_person
    # Weak looks, so that genuine scores lie among the impostors', where they cost the most.
    looks = 0.4 * torch.randn(faces // per_person + 1, dim, generator=generator)
    embeddings = functional.normalize(looks[labels] + torch.randn(faces, dim, generator=generator))
    ours, floors = [], []
    for _ in range(repeats):
        floors.append(timed(_floor, embeddings)[1])
        outcome, seconds = timed(all_pairs_outcome, embeddings, labels.numpy())
        ours.append(seconds)
    row = {
        "pairs": outcome.details["pairs"],
        "seconds": statistics.median(ours),
        "floor_seconds": statistics.median(floors),
        "time_ratio": median_ratio(ours, floors),
        "interval_seconds": timed(compare, {"model": outcome})[1],
        "peak_gib": process_peak_bytes() / 2**30,  # of the whole process, intervals included
    }
    yield [row]


def _floor(embeddings: Tensor) -> None:
    buffer = torch.empty(_ROWS * _COLUMNS)
    for start in range(0, len(embeddings), _ROWS):
        rows = embeddings[start : start + _ROWS]
        for columns in embeddings[start:].split(_COLUMNS):
            out = buffer[: len(rows) * len(columns)].view(len(rows), -1)
            torch.mm(rows, columns.T, out=out).amax()


def made_up_faces(count: int) -> tuple[Tensor, np.ndarray]:
    """A person's faces have a cosine of 0.6. There are 20 on average, and up to hundreds."""
    generator = torch.Generator().manual_seed(0)
    people = torch.randn(count // 20, DIMENSION, generator=generator)
    labels = (len(people) * torch.rand(count, generator=generator) ** 1.5).long()
    faces = torch.empty(count, DIMENSION, dtype=torch.float16)
    for rows, people_of_rows in zip(faces.split(4096), labels.split(4096), strict=True):
        noise = torch.randn(rows.shape, generator=generator)
        rows.copy_(functional.normalize(0.8 * noise + people[people_of_rows]))
    return faces, labels.numpy()


def pairwise_f(found: np.ndarray, truth: np.ndarray) -> float:
    def pairs(labels: np.ndarray) -> int:
        sizes = np.unique(labels, axis=0, return_counts=True)[1]
        return int((sizes * (sizes - 1)).sum())

    return 2 * pairs(np.stack([found, truth], axis=1)) / (pairs(found) + pairs(truth))


def _identify(count: int) -> Row:
    """`right` is the share of probes that are named rightly."""
    faces, labels = made_up_faces(count + PROBES)
    (cosines, rows), seconds = timed(neighbours, faces[count:], faces[:count], 1)
    named = np.where(cosines[:, 0] > THRESHOLD, labels[rows[:, 0]], -1)
    truth = np.where(np.isin(labels[count:], labels[:count]), labels[count:], -1)
    return _cost(f"identify {PROBES:,}", count, seconds) | {"right": float(np.mean(named == truth))}


def _cluster(count: int) -> Row:
    """`right` is the pairwise F score."""
    faces, labels = made_up_faces(count)
    found, seconds = timed(cluster, faces, THRESHOLD)
    return _cost("cluster", count, seconds) | {"right": pairwise_f(found, labels)}


def _merge(count: int) -> Row:
    """Two sets share a third of the people, and a tenth of the labels are wrong."""
    chance, faces = np.random.default_rng(0), face_records(count, DIMENSION)
    faces["embedding"], people = made_up_faces(count)
    faces["thumbnail"] = chance.integers(256, size=faces["thumbnail"].shape, dtype=np.uint8)
    labels = 2 * people + np.where(people % 3, people % 2, chance.integers(2, size=count))
    labels = np.where(chance.random(count) < 0.1, chance.permutation(labels), labels)
    sets = np.arange(labels.max() + 1) % 2
    judged, seconds = timed(judge, faces, labels, sets, torch.zeros(DIMENSION), [])
    found = np.where(judged.person < 0, -1 - np.arange(count), judged.person)
    return _cost("merge", count, seconds) | {"right": pairwise_f(found, people)}


def _cost(task: str, faces: int, seconds: float) -> Row:
    return {"task": task, "faces": faces, "seconds": seconds, "peak_gb": process_peak_bytes() / 1e9}


def measure_search(faces: int) -> Iterator[list[Row]]:
    check_range("--faces", faces, at_least=100)
    yield [in_new_process(task, faces) for task in (_identify, _cluster, _merge)]
