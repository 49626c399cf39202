import numpy as np
import pytest
import torch
from PIL import ImageEnhance, ImageOps
from scipy.spatial.distance import cdist

from recognition.inference import neighbours as search
from recognition.inference.copies import copy_groups, is_near_copy, thumbnail_of
from tests.drawn_faces import draw


@pytest.mark.parametrize("seed", range(4))
def test_a_small_search_is_exact(seed, monkeypatch):
    monkeypatch.setattr(search, "_ROWS_AT_ONCE", 7)
    monkeypatch.setattr(search, "_COLUMNS_AT_ONCE", 3 + 5 * seed)
    queries, candidates = np.split(np.random.default_rng(seed).normal(size=(70, 9)), [30])
    cosines, rows = search.neighbours(torch.tensor(queries), torch.tensor(candidates), 42)
    expected = 1 - cdist(queries, candidates, "cosine")
    assert rows[:, :40].tolist() == (-expected).argsort().tolist()
    np.testing.assert_allclose(cosines[:, :40], -np.sort(-expected), atol=1e-6)
    assert cosines[:, 40:].isneginf().all()


def test_the_index_finds_the_same_person_with_an_exact_cosine(monkeypatch):
    monkeypatch.setattr(search, "_FEWEST_INDEXED", 0)
    monkeypatch.setattr(search, "MOST_EXACT_PRODUCTS", 0)
    chance = torch.Generator().manual_seed(0)
    people = torch.randn(6400, 122, generator=chance)
    faces = people + 0.8 * torch.randn(people.shape, generator=chance)
    cosines, rows = search.neighbours(faces, people, 2)
    assert (rows[:, 0] == torch.arange(6400)).float().mean() > 0.99
    torch.testing.assert_close(cosines, torch.cosine_similarity(faces[:, None], people[rows], 2))
    assert torch.equal(search.neighbours(faces, people, 2)[1], rows)


def test_bursts_of_one_picture_are_one_group_however_long():
    chance = np.random.default_rng(0)
    pictures = chance.integers(20, 230, (3, 256))
    bursts = pictures[[0, 0, 1, 2]] + chance.integers(-4, 5, (4, 256))
    rows = np.vstack(
        [bursts.repeat(50, axis=0) + chance.integers(2, size=(200, 256)), [[9] * 256] * 2]
    )
    groups = copy_groups(rows.astype(np.uint8))
    assert np.unique(groups, return_counts=True)[1].tolist() == [100, 50, 50, 1, 1]


@pytest.mark.parametrize("person", range(5))
def test_a_changed_picture_is_a_near_copy_and_another_shot_is_not(person):
    picture = draw(person, 0, size=112)
    changed = ImageOps.mirror(picture.resize((72, 72), box=(4, 1, 110, 108)))
    changed = ImageEnhance.Brightness(changed).enhance(1.2)
    assert is_near_copy(thumbnail_of(changed), thumbnail_of(picture))
    assert not is_near_copy(thumbnail_of(draw(person, 1, size=112)), thumbnail_of(picture))
