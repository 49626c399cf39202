"""Score a made-up set of IJB-C's size, against a loop over templates with gathered pair products.

Each method runs in a process of its own, from the features in memory and the pair list on disk
to one score a pair. Both use the same fast reader for the list, and fp32 for the products.
"""

import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recognition.benchmark.measure import Row, in_new_process, process_peak_bytes, timed
from recognition.errors import check_range
from recognition.evaluation.protocols.ijb import read_template_pairs
from recognition.evaluation.protocols.templates import (
    TemplatePairs,
    Templates,
    score_template_pairs,
    template_outcome,
)
from recognition.evaluation.report.comparison import compare

IMAGES, GALLERY, PROBES, PAIRS, DIMENSION = 469_375, 3_531, 19_593, 15_658_489, 512


@dataclass
class Faces:
    features: np.ndarray
    templates: np.ndarray
    media: np.ndarray
    detector_scores: np.ndarray


def template_ids(fraction: float) -> tuple[np.ndarray, int]:
    """Sparse ids, the gallery's first, and the gallery's size. Template i shows person i % size."""
    gallery, probes = (max(2, round(count * fraction**0.5)) for count in (GALLERY, PROBES))
    return np.random.default_rng(0).choice(200_000, gallery + probes, replace=False), gallery


def make_faces(fraction: float) -> Faces:
    generator = np.random.default_rng(1)
    ids, people = template_ids(fraction)
    extra = generator.integers(len(ids), size=max(0, round(IMAGES * fraction) - len(ids)))
    templates = np.sort(np.concatenate([np.arange(len(ids)), extra]))
    features = generator.standard_normal((len(templates), DIMENSION), dtype=np.float32)
    looks = 0.2 * generator.standard_normal((people, DIMENSION), dtype=np.float32)
    for start in range(0, len(templates), 4096):
        features[start : start + 4096] += looks[templates[start : start + 4096] % people]
    media = 6 * templates + generator.integers(6, size=len(templates))
    scores = generator.uniform(0.3, 1, len(templates)).astype(np.float32)
    return Faces(features, ids[templates], media, scores)


def write_pairs(path: Path, fraction: float) -> None:
    """As in IJB-C, each gallery template meets its own probes and a share of the others."""
    generator = np.random.default_rng(2)
    ids, gallery = template_ids(fraction)
    people = np.arange(gallery, len(ids)) % gallery
    texts = np.array([str(template) for template in ids[gallery:]], dtype=object)
    shares = np.diff(np.linspace(0, PAIRS * fraction, gallery + 1).round()).astype(int)
    with path.open("w") as file:
        for first, share in enumerate(shares):
            same = people == first
            chosen = (generator.random(len(same)) - same).argpartition(share)[:share]
            endings = texts[chosen] + np.where(same[chosen], " 1\n", " 0\n")
            file.write(f"{ids[first]} " + f"{ids[first]} ".join(endings))


def ours(faces: Faces, path: Path) -> tuple[np.ndarray, TemplatePairs]:
    templates = Templates(faces.templates, faces.media, faces.detector_scores)
    pairs = read_template_pairs(path, templates.ids)
    features = torch.from_numpy(faces.features)
    parts = ((start, features[start : start + 512]) for start in range(0, len(features), 512))
    return score_template_pairs(templates.pool(parts, DIMENSION), pairs), pairs


def loop(faces: Faces, path: Path) -> tuple[np.ndarray, TemplatePairs]:
    ids = np.unique(faces.templates)
    pairs = read_template_pairs(path, ids)
    pooled = np.zeros((len(ids), DIMENSION), dtype=np.float32)
    for position, template in enumerate(ids):
        rows = np.flatnonzero(faces.templates == template)
        weighted = faces.features[rows] * faces.detector_scores[rows, None]
        media = faces.media[rows]
        for medium in np.unique(media):
            pooled[position] += weighted[media == medium].mean(axis=0)
    pooled /= np.linalg.norm(pooled, axis=1, keepdims=True)
    scores = np.empty(len(pairs.same), dtype=np.float32)
    for start in range(0, len(scores), 100_000):
        part = slice(start, start + 100_000)
        scores[part] = (pooled[pairs.first[part]] * pooled[pairs.second[part]]).sum(axis=1)
    return scores, pairs


def _scored(method: Callable[..., Any], path: Path, fraction: float) -> tuple[Row, np.ndarray]:
    faces = make_faces(fraction)
    (scores, pairs), seconds = timed(method, faces, path)
    if method is ours:  # The ROC and the bootstrap count toward the memory, but not the time.
        compare({"model": template_outcome(scores, pairs, len(np.unique(faces.templates)))})
    row = {"method": method.__name__, "pairs": len(scores), "seconds": seconds}
    return row | {"peak_gb": process_peak_bytes() / 1e9}, scores


def measure_templates(fraction: float) -> Iterator[list[Row]]:
    check_range("--fraction", fraction, at_least=1e-3, at_most=4)
    with tempfile.TemporaryDirectory() as folder:
        write_pairs(path := Path(folder, "template_pair_label.txt"), fraction)
        found = in_new_process(_scored, ours, path, fraction)
        expected = in_new_process(_scored, loop, path, fraction)
    np.testing.assert_allclose(found[1], expected[1], rtol=0, atol=1e-5)
    yield [found[0], expected[0]]
