"""Nothing that a release offered may go or change. Adding to it is free."""

import json
from pathlib import Path

import pytest

from tests.promises.surface import SECTIONS, recipes

RELEASES = sorted(Path(__file__).parents[1].glob("fixtures/releases/*.jsonl"))


def promised(section):
    rows = [json.loads(line) for path in RELEASES for line in path.read_text().splitlines()]
    return [(promise, value) for name, promise, value in rows if name == section]


@pytest.mark.parametrize("section", SECTIONS)
def test_every_promise_is_kept(section):
    today = json.loads(json.dumps(SECTIONS[section]()))
    assert promised(section)
    assert not [
        f"{promise}: was {value!r}, is {today.get(promise, 'gone')!r}"
        for promise, value in promised(section)
        if today.get(promise, "gone") != value
    ]


def test_a_released_recipe_sets_no_further_released_key():
    released = dict(promised("recipes"))
    for promise in recipes().keys() - released.keys():
        option, _, key = promise.partition(" ")
        is_released = f"{option} default folder" in released or f"{option} name" in released
        assert not (is_released and f"by default {key}" in released), promise
