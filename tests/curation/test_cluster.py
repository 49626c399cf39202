import numpy as np
import pytest
import torch
from scipy.cluster.hierarchy import fcluster, linkage
from sklearn.metrics import adjusted_rand_score
from torch.nn import functional

from recognition.curation import cluster as clustering


def faces(labels, noise, seed=0, length=32):
    generator = torch.Generator().manual_seed(seed)
    people = torch.randn(max(labels) + 1, length, generator=generator)
    shots = noise * torch.randn(len(labels), length, generator=generator)
    return functional.normalize(people[labels] + shots)


@pytest.mark.parametrize("seed", range(6))
def test_it_is_scipys_average_linkage_where_no_link_is_left_out(seed, monkeypatch):
    monkeypatch.setattr(clustering, "_NEIGHBOURS", 1000)
    embeddings = faces(np.random.default_rng(seed).integers(0, 30, 200), 1.1, seed)
    threshold = 0.2 + 0.06 * seed
    expected = fcluster(linkage(embeddings, "average", "cosine"), 1 - threshold, "distance")
    found = clustering.cluster(embeddings, threshold)
    assert adjusted_rand_score(found, expected) == 1
    assert (np.diff(np.bincount(found)) <= 0).all()


def test_bursts_and_copies_larger_than_a_neighbourhood_still_join():
    people = np.repeat([0, 0, 0, 1, 2], 60)
    bursts = faces(people[::60], 0.5).repeat_interleave(60, dim=0)
    bursts[60:] += 0.02 * torch.randn(240, 32, generator=torch.Generator().manual_seed(1))
    assert clustering.cluster(functional.normalize(bursts), 0.5).tolist() == people.tolist()
    assert clustering.cluster(bursts[:1], 0.5).tolist() == [0]


@pytest.mark.parametrize("people", [3, 300])
def test_the_estimated_threshold_separates_few_people_or_many(people):
    labels = np.arange(900) % people
    embeddings = faces(labels, 0.6, length=128)
    found = clustering.cluster(embeddings, clustering.estimate_threshold(embeddings))
    assert adjusted_rand_score(found, labels) > 0.99


@pytest.mark.parametrize("share", [0.25, 0.7, 0.9, 1])
def test_one_person_may_fill_the_pile(share):
    generator, count = np.random.default_rng(0), round(60 * share)
    labels = np.concatenate([np.zeros(count, int), 1 + np.arange(60 - count) // 2])
    rows = generator.normal(size=(60, 256))[labels] + 0.7 * generator.normal(size=(60, 256))
    embeddings = torch.nn.functional.normalize(torch.from_numpy(rows).float())
    threshold = clustering.estimate_threshold(embeddings)
    assert (threshold is None) == (share == 1)
    assert share == 1 or clustering.cluster(embeddings, threshold).tolist() == labels.tolist()
