"""The search of `identify` and the grouping of `cluster`, on made-up embeddings."""

import time
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from recognition.benchmark.measure import in_new_process, process_peak_bytes
from recognition.errors import check_range
from recognition.inference.clustering import cluster
from recognition.inference.search import nearest

DIMENSION, PROBES, THRESHOLD = 512, 1000, 0.35


@dataclass(frozen=True)
class SearchResult:
    task: str
    faces: int
    seconds: float
    peak_gb: float
    right: float  # the share of probes named rightly, or the pairwise F score


def made_up_faces(count: int) -> tuple[Tensor, np.ndarray]:
    """One person's faces have a cosine of about 0.6. Some people have hundreds, and many one."""
    generator = torch.Generator().manual_seed(0)
    people = torch.randn(count // 5, DIMENSION, generator=generator)
    labels = (len(people) * torch.rand(count, generator=generator) ** 2).long()
    faces = torch.randn(count, DIMENSION, generator=generator)
    for rows, own in zip(faces.split(4096), labels.split(4096), strict=True):
        rows.copy_(functional.normalize(0.8 * rows + people[own]))
    return faces, labels.numpy()


def pairwise_f(found: np.ndarray, truth: np.ndarray) -> float:
    def pairs(labels: np.ndarray) -> int:
        sizes = np.unique(labels, axis=0, return_counts=True)[1]
        return int((sizes * (sizes - 1)).sum())

    return 2 * pairs(np.stack([found, truth], axis=1)) / (pairs(found) + pairs(truth))


def _identify(count: int) -> SearchResult:
    faces, labels = made_up_faces(count + PROBES)
    start = time.perf_counter()
    cosines, rows = nearest(faces[count:], faces[:count])
    seconds = time.perf_counter() - start
    named = np.where(cosines > THRESHOLD, labels[rows], -1)
    truth = np.where(np.isin(labels[count:], labels[:count]), labels[count:], -1)
    right = float(np.mean(named == truth))
    return SearchResult(f"identify {PROBES:,}", count, seconds, process_peak_bytes() / 1e9, right)


def _cluster(count: int) -> SearchResult:
    faces, labels = made_up_faces(count)
    start = time.perf_counter()
    found = cluster(faces, THRESHOLD)
    seconds, peak = time.perf_counter() - start, process_peak_bytes() / 1e9
    return SearchResult("cluster", count, seconds, peak, pairwise_f(found, labels))


def measure_search(faces: int) -> Iterator[list[SearchResult]]:
    check_range("--faces", faces, at_least=100)
    yield [in_new_process(task, faces) for task in (_identify, _cluster)]
