"""Stated rates, against new people who are drawn like those of the calibration."""

import numpy as np
import pytest
import torch
from scipy.stats import chi2

from recognition.inference.gallery import Gallery
from recognition.inference.thresholds import (
    Thresholds,
    how_to_calibrate,
    thresholds_of_all_pairs,
    thresholds_of_pairs,
)
from recognition.models import Threshold


def population(people, seed, shots=4, children=0.0):
    """Children share a part of their faces, so they resemble each other more than others do."""
    generator = np.random.default_rng(seed)
    centres = generator.normal(size=(people, 128))
    centres[generator.random(people) < children, 0] = 8
    rows = centres.repeat(shots, axis=0) + 0.7 * generator.normal(size=(people * shots, 128))
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    return torch.from_numpy(rows).float(), np.arange(people).repeat(shots)


def calibrated(people, seed, **options):
    return Thresholds(
        thresholds_of_all_pairs(*population(people, seed, **options), "s", True), True
    )


@pytest.mark.parametrize("people", [5, 12, 50, 500])
def test_every_stored_rate_holds_on_new_people(people):
    rows, labels = population(1000, 99, shots=2, children=0.15)
    impostors = np.sort((rows @ rows.T).numpy()[labels[:, None] < labels])
    ratios = {}
    for seed in range(10):
        for far, own in calibrated(people, seed, children=0.15).items():
            passed = 1 - impostors.searchsorted(own.cosine, "right") / len(impostors)
            ratios.setdefault(far, []).append(passed / far)
    assert max(map(np.mean, ratios.values())) <= 1
    assert max(map(max, ratios.values())) <= 3
    assert people < 500 or np.mean(ratios[0.01]) > 0.3  # It is not safe by refusing everything.


@pytest.mark.parametrize("shots", [2, 40])
def test_the_evidence_is_couples_of_people_however_many_images_they_have(shots):
    bound = chi2.ppf(0.95, 2) / 2 / (12 * 11 / 2)  # Poisson's, for no event
    assert bound < min(calibrated(12, 0, shots=shots)) == 0.05
    assert "of 25 or more people" in how_to_calibrate(0.01)
    assert (min(calibrated(25, 0)), min(calibrated(24, 0))) == (0.01, 0.02)


def test_listed_pairs_give_what_all_pairs_do_if_they_are_all():
    rows, labels = population(30, 1, children=0.3)
    sides = np.stack(np.triu_indices(len(rows), 1))
    cosines, people = (rows @ rows.T).numpy()[*sides], labels[sides]
    listed = thresholds_of_pairs(cosines, people[0] == people[1], people, "s", True)
    assert listed == thresholds_of_all_pairs(rows, labels, "s", True)


def test_any_rate_can_be_asked_for_and_none_is_extrapolated():
    stored = [Threshold(0.1, 0.2, 1, "a", True, 9), Threshold(0.001, 0.4, 1, "a", True, 9)]
    stored += [Threshold(1e-4, 0.9, 1, "b", True, 9), Threshold(0.1, 0.8, 1, "b", False, 9)]
    thresholds = Thresholds(stored, mirror=True)
    assert (thresholds[0.01].cosine, thresholds[0.01].far) == (pytest.approx(0.3), 0.01)
    assert thresholds.at(1e-6) == stored[1]
    with pytest.raises(KeyError, match=r"strictest threshold is thresholds\[0.001\]"):
        thresholds[1e-6]
    assert Thresholds(stored, mirror=False)[0.1].cosine == 0.8
    with pytest.raises(KeyError, match="--calibrate SET"):
        Thresholds([], mirror=True)[0.01]


def test_a_gallery_shows_that_its_children_need_more_than_adults_thresholds():
    thresholds, (rows, labels) = calibrated(500, 0), population(2100, 1, shots=3, children=0.3)
    enrolled = np.flatnonzero((labels < 100) & (np.arange(len(labels)) % 3 > 0))
    gallery = Gallery(rows[enrolled], labels[enrolled], None, 0)
    plain = thresholds.at(0.01 / gallery.chances).cosine
    limits = plain + np.array([gallery.surcharge(row, thresholds) for row in range(200)])
    cosines, nearest = (own.numpy() for own in (rows @ gallery.embeddings.T).max(dim=1))
    is_named = cosines > limits[nearest]
    assert is_named[300:].mean() <= 0.01 < 0.03 < (cosines[300:] > plain).mean()
    assert is_named[:300:3].mean() > 0.7
