import unicodedata

import pytest

from recognition import InputError
from recognition.data.text.matching import match_names

NAMES = ["ann/1.jpg", "bob/1.jpg", "Zoë/2.jpg"]


@pytest.mark.parametrize(
    "listed",
    [
        ["bob/1.jpg", unicodedata.normalize("NFD", "Zoë/2.jpg")],
        ["/data/set/bob/1.jpg", "/data/set/Zoë/2.jpg"],
        ["bob/1", "Zoë/2"],
        ["bob/1.png", "2.png"],
    ],
)
def test_other_spellings_of_a_name_match(listed):
    assert match_names(NAMES, listed, "file").tolist() == [-1, 0, 1]


def test_a_file_with_the_sets_own_names_lends_no_line_to_another_image():
    listed = ["bob/1.jpg", "Zoë/2.jpg", "ann/1.png"]
    assert match_names(NAMES, listed, "file").tolist() == [-1, 0, 1]


@pytest.mark.parametrize("listed", [["1.jpg"], ["a/bob/1.jpg", "b/bob/1.jpg"]])
def test_an_ambiguous_name_is_refused(listed):
    with pytest.raises(InputError, match=r"could be .*'bob/1\.jpg'"):
        match_names(NAMES, listed, "file")
