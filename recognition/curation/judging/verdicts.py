"""What the judge decides about each image."""

from dataclasses import dataclass
from enum import IntEnum

import numpy as np


class Reason(IntEnum):
    FITS = 0
    JOINED = 1
    TWO_PEOPLE = 2
    WRONG_LABEL = 3
    STRANGER = 4
    COPY = 5
    NO_FACE = 6
    UNREADABLE = 7
    TEST_PERSON = 8
    EDITED = 9

    def __str__(self) -> str:
        return self.name.lower().replace("_", " ")


@dataclass
class Judgement:
    person: np.ndarray  # per image; -1 if it is dropped
    reason: np.ndarray
    score: np.ndarray  # how far the deciding cosine lies from its limit
    rival: np.ndarray  # per image: one of the original, or of the person that it nearly joined
