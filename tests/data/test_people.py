import pytest

from recognition.data.people import same_in_both, same_in_mix


@pytest.mark.parametrize(
    ("one", "other", "is_same"),
    [
        ("Ann_Lee", "ann lee", True),
        ("Zoe\u0308", "Zoë", True),
        ("007", "7", True),
        ("1_23", "12_3", False),
        ("ann", "anne", False),
        ("", "", False),
    ],
)
def test_a_mix_and_two_sets_agree_on_who_is_the_same(one, other, is_same):
    assert bool(same_in_mix([f"1:{one}", f"2:{other}"])) == is_same
    assert bool(list(same_in_both([one], [f"2:{other}"]))) == is_same


def test_names_that_one_set_keeps_apart_match_only_exactly():
    assert [list(group) for group in same_in_mix(["1:Ann", "1:ann", "2:ann"])] == [[1, 2]]
    for among, expected in ((range(1), []), (range(1, 2), [(1, 0)]), (None, [(1, 0)])):
        assert [match[:2] for match in same_in_both(["Ann", "ann"], ["ann"], among)] == expected
