"""The decisions of a merge, on made-up embeddings whose people are known."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.metrics import adjusted_rand_score

from recognition.curation.judging.judge import judge
from recognition.curation.judging.verdicts import Reason
from recognition.curation.store import FACELESS, UNREADABLE, face_records
from tests.drawn_faces import unit

LOOKS = np.random.default_rng(0).normal(size=(400, 256))
NOBODY = torch.tensor(unit(LOOKS[-1]), dtype=torch.float32)


def faces_of(people, noise=0.75, seed=0, looks=LOOKS):
    chance, faces = np.random.default_rng([1, seed]), face_records(len(people), 256)
    shots = np.reshape(noise, (-1, 1)) * chance.normal(size=(len(people), 256))
    faces["embedding"] = unit(looks[people] + shots)
    faces["thumbnail"] = chance.integers(256, size=faces["thumbnail"].shape)
    return faces


def judged(faces, labels, sets=None, tested=()):
    sets = np.zeros(labels.max() + 1, int) if sets is None else sets
    return judge(faces, labels, sets, NOBODY, list(map(known_by_faces_alone, tested)))


def known_by_faces_alone(means):
    return SimpleNamespace(means=means, are_among=lambda faces: np.zeros(len(faces), bool))


@pytest.mark.parametrize("seed", range(4))
def test_planted_faults_are_mended(seed):
    chance = np.random.default_rng(seed)
    people = np.repeat(range(100), 8)
    labels = people.copy()
    labels[:160:2] += 100  # under two labels, in one set or in two
    labels[(people >= 90)] = 80 + people[people >= 90] % 10  # two people under one
    wrong = chance.choice(np.flatnonzero((people >= 20) & (people < 80)), 40, replace=False)
    labels[wrong] = (labels[wrong] + chance.integers(1, 20, 40)) % 80
    people = np.append(people, range(200, 230))
    labels = np.append(labels, chance.integers(20, 80, 30))
    tested = torch.tensor(unit(LOOKS[[50, 51, 300]]), dtype=torch.float32)
    result = judged(faces_of(people, seed=seed), labels, np.arange(120) // 110, [tested])

    is_leak = np.isin(people, [50, 51])
    assert (result.reason == Reason.TEST_PERSON).tolist() == is_leak.tolist()
    assert np.mean(result.reason[800:] == Reason.STRANGER) > 0.9
    good = np.flatnonzero(~is_leak[:800])
    assert result.person[good].min() >= 0
    assert adjusted_rand_score(result.person[good], people[good]) > 0.995
    assert np.mean(result.reason[wrong[~is_leak[wrong]]] == Reason.WRONG_LABEL) > 0.95
    assert set(result.reason[:160]) == {Reason.JOINED}
    assert np.sum(result.reason[640:800] == Reason.TWO_PEOPLE) == 80


@pytest.mark.parametrize("hard_share", [0, 0.3, 1])
def test_a_clean_set_stays_as_it_is_however_hard_its_faces(hard_share):
    people, chance = np.repeat(range(150), 6), np.random.default_rng(0)
    noise = np.where(chance.random(900) < hard_share, chance.uniform(1.5, 6, 900), 0.75)
    result = judged(faces_of(people, noise), people)
    assert np.mean(result.reason != Reason.FITS) < 0.005


def test_blurred_faces_keep_their_labels_in_a_dirty_set():
    people = np.append(np.repeat(range(100), 6), [398] * 30 + [*range(200, 300)])
    labels = np.append(people[:600], np.arange(130) % 100)
    result = judged(faces_of(people), labels)
    assert result.person[600:630].tolist() == result.person[:180:6].tolist()
    assert np.mean(result.reason[630:] == Reason.STRANGER) > 0.95


def test_relatives_stay_apart_while_each_joins_its_namesake_in_another_set():
    kin = LOOKS[np.arange(120) // 3 + 200] * np.linspace(0, 1.3, 40).repeat(3)[:, None]
    people = np.repeat(range(120), 8)
    looks = 16 * unit(LOOKS[:120] + kin)
    labels = people + 120 * (np.arange(960) % 2)
    result = judged(faces_of(people, looks=looks), labels, np.arange(240) // 120)
    assert adjusted_rand_score(result.person, people) == 1


def test_what_is_no_face_goes_even_where_it_fills_a_label():
    people = np.append(np.repeat(range(30), 5), [399] * 8)
    labels = np.append(people[:150], [0, 1, 2, 30, 30, 30, 30, 30])
    faces = faces_of(people)
    faces["state"][:2], faces["thumbnail"][5] = (UNREADABLE, FACELESS), 128
    result = judged(faces, labels)
    assert np.flatnonzero(result.person < 0).tolist() == [0, 1, 5, *range(150, 158)]
    assert result.reason[result.person < 0].tolist() == [Reason.UNREADABLE] + [Reason.NO_FACE] * 10


@pytest.mark.parametrize("labels", [[0], [0, 0], [0, 1], [0, 0, 0, 1, 1, 2]])
def test_the_smallest_sets_are_kept(labels):
    labels = np.array(labels)
    assert adjusted_rand_score(judged(faces_of(labels), labels).person, labels) == 1


def test_of_a_burst_the_largest_file_stays():
    people = np.repeat(range(20), 30)
    faces = faces_of(people)
    faces[:25] = faces[0]
    faces["bytes"][7] = 1
    result = judged(faces, people)
    assert np.flatnonzero(result.reason == Reason.COPY).tolist() == [*range(7), *range(8, 25)]
    assert set(result.rival[:7]) == {7}
