"""A detector that copes with an album, from one that sees only upright faces of middling size."""

import cmath
import math
import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from recognition.data.photo import AnyPhoto, Photo, open_photo, to_template
from recognition.errors import InputError
from recognition.inference.yunet import (
    Face,
    YuNet,
    centre_of,
    is_same_place,
    mirrored,
    moved,
    prominence,
    side_of,
)

_OVERVIEW_SIDE, _CLOSE_UP_SIDE, _TILE_SIDE, _FINEST_SIDE = 640, 160, 640, 5120
_TILE_OVERLAP = 64
_GROUP_SCALE, _LARGEST_STEP = 0.5, 4
_CLOSE_LOOK_SIDE, _CLOSE_LOOK_FACE = 128, 84  # the picture, and the template in its middle
_MOST_CLOSE_LOOKS = 6
# YuNet's landmarks show a third of a face's roll, and seldom over 8°. So each look turns further
# than they say, until they are level.
_ROLL_GAIN, _LARGEST_TURN, _LEVEL = 2.5, math.radians(20), math.radians(2)
_SURE_SCORE = 0.9  # A face that scores this ends the search.
_LOWEST_SCORE, _PLAIN_SEARCHES = 0.6, 2
# Each further view is another chance to be wrong, so what it shows must score higher.
_LOWEST_LATER_SCORE = 0.75
# A mask looks like a forehead, so a turned face that is not sure must beat an upright one by far.
_TURNING_COST, _UNSURE_TURNING_COST = 0.02, 0.1
# A masked face that fills the frame is often seen only in the close-up, where it scores this.
_LOWEST_UNCONFIRMED_SCORE, _FILLING_SHARE, _UNCONFIRMED_SCORE = 0.7, 0.6, 0.79


class _View(NamedTuple):
    scale: complex
    shift: complex
    size: tuple[int, int]


class FaceDetector:
    """Call it with a path, a PIL image or a uint8 RGB tensor (3, H, W) for the faces in it.

    Each has `.box`, `.landmarks` and `.score`, and the large central one comes first. `path` is
    YuNet's file, which is otherwise fetched from the Hub. `find` puts another detector in YuNet's
    place: a function from a PIL image to such faces.
    """

    def __init__(
        self,
        path: str | os.PathLike[str] | None = None,
        *,
        find: Callable[[Image.Image], Sequence[Face]] | None = None,
    ) -> None:
        self.find = find or YuNet(path)

    @property
    def digest(self) -> str:
        """Tells whether stored results are this detector's."""
        return getattr(self.find, "digest", None) or repr(self.find)

    def __call__(self, photo: AnyPhoto) -> list[Face]:
        return self.everyone(open_photo(photo))

    def everyone(self, photo: Photo) -> list[Face]:
        """`search` ends at a clear face. This goes on to the small and sideways ones beside it."""
        faces = self.search(photo)
        for views, lowest in _further_searches(photo.size):
            for sighting in (face for view in views for face in self._look(photo, view)):
                if any(is_same_place(sighting, known) for known in faces):
                    continue
                face = self._look_closely(photo, sighting)
                if face is not None and face.score >= lowest:
                    faces = _with_face(faces, _within(face, photo.size))
        return sorted(faces, key=lambda face: prominence(face, photo.size), reverse=True)

    def search(self, photo: Photo, least_share: float = 0.0, quickly: bool = False) -> list[Face]:
        """It may leave out faces with under `least_share` of the first one's prominence.

        `quickly` finds only those that are upright and not small.
        """

        def weight(face: Face) -> float:
            return prominence(face, photo.size)

        faces: list[Face] = []
        searches = islice(_searches(photo.size), _PLAIN_SEARCHES if quickly else None)
        for number, views in enumerate(searches):
            lowest = _LOWEST_SCORE if number < _PLAIN_SEARCHES else _LOWEST_LATER_SCORE
            sightings = [face for view in views for face in self._look(photo, view)]
            for sighting in sorted(sightings, key=weight, reverse=True):
                sure = [face for face in faces if face.score >= _SURE_SCORE]
                if sure and weight(sighting) < least_share * max(map(weight, sure)):
                    break
                face = self._look_closely(photo, sighting)
                if face is not None and face.score >= lowest:
                    faces = _with_face(faces, face)
                elif number == 1 and not (faces or quickly) and _fills(sighting, photo.size):
                    faces = [replace(sighting, score=min(sighting.score, _UNCONFIRMED_SCORE))]
            if faces and max(faces, key=weight).score >= _SURE_SCORE:
                break
        return sorted((_within(face, photo.size) for face in faces), key=weight, reverse=True)

    def _look(self, photo: Photo, view: _View) -> list[Face]:
        found = self.find(photo.view(*view))
        return [moved(face, 1 / view.scale, -view.shift / view.scale) for face in found]

    def _look_closely(self, photo: Photo, face: Face) -> Face | None:
        """Landmarks are best on an upright face of one size, averaged with its mirror image's."""
        side, further = _CLOSE_LOOK_SIDE, 0.0
        for _ in range(_MOST_CLOSE_LOOKS):
            try:
                scale, shift = to_template(face.landmarks, _CLOSE_LOOK_FACE)
            except InputError:
                return None
            turn, middle = cmath.rect(1, further), (1 + 1j) / 2
            scale, shift = turn * scale, turn * (shift - _CLOSE_LOOK_FACE * middle) + side * middle
            picture, before = photo.view(scale, shift, (side, side)), moved(face, scale, shift)
            both = (
                self.find(picture),
                [mirrored(face, side) for face in self.find(ImageOps.mirror(picture))],
            )
            seen = [
                min(near, key=lambda face: abs(centre_of(face) - centre_of(before)))
                for found in both
                if (near := [face for face in found if is_same_place(face, before)])
            ]
            if not seen:
                return None
            after = Face(
                tuple(np.mean([look.box for look in seen], axis=0).tolist()),
                np.mean([look.landmarks for look in seen], axis=0),
                sum(look.score for look in seen) / len(seen),
            )
            face, roll = moved(after, 1 / scale, -shift / scale), _roll(after)
            error = np.abs(after.landmarks - before.landmarks).mean() / side_of(after)
            if abs(roll) < _LEVEL and error < 0.06:
                break
            further = float(np.clip(_ROLL_GAIN * roll, -_LARGEST_TURN, _LARGEST_TURN)) - roll
        return face


def _searches(size: tuple[int, int]) -> Iterator[list[_View]]:
    """Groups of views, the likeliest to show the faces first."""
    overview = min(1, _OVERVIEW_SIDE / max(size))
    close_up = _CLOSE_UP_SIDE / max(size)
    yield [_View(1, 0, size) if overview == 1 else _whole(size, overview)]
    yield [_whole(size, close_up, border=48)]
    turns = [1j, -1j, -1]
    yield [_whole(size, overview * turn, border=16) for turn in turns]
    yield [_whole(size, close_up * turn, border=48) for turn in turns]
    yield [_whole(size, overview * cmath.rect(1, way * cmath.pi / 4)) for way in (1, -1)]
    scale = overview
    while scale < 1 and scale * max(size) < _FINEST_SIDE:
        scale = min(1, 3 * scale)
        yield _tiles(size, scale)


def _further_searches(size: tuple[int, int]) -> Iterator[tuple[list[_View], float]]:
    """Groups of views, each with the score that a face in them must reach."""
    overview = min(1, _OVERVIEW_SIDE / max(size))
    if overview < 1:
        # At half the size, a face of 40 pixels still has twice as many as YuNet needs.
        finest = min(1, max(_GROUP_SCALE, 2 * overview))
        if finest > _LARGEST_STEP * overview:  # A tile can cut a face that the overview misses.
            yield _tiles(size, math.sqrt(finest * overview)), _LOWEST_LATER_SCORE
        yield _tiles(size, finest), _LOWEST_LATER_SCORE
    yield [_whole(size, overview * turn, border=16) for turn in (1j, -1j, -1)], _SURE_SCORE


def _tiles(size: tuple[int, int], scale: float) -> list[_View]:
    """Equal ones that overlap, and cover little else than the photograph."""
    axes = []
    for length in size:
        to_cover = max(1, scale * length - _TILE_OVERLAP)
        count = math.ceil(to_cover / (_TILE_SIDE - _TILE_OVERLAP))
        side = 32 * math.ceil((to_cover / count + _TILE_OVERLAP) / 32)
        axes.append((side, [number * (side - _TILE_OVERLAP) for number in range(count)]))
    (width, lefts), (height, tops) = axes
    return [_View(scale, -complex(x, y), (width, height)) for y in tops for x in lefts]


def _whole(size: tuple[int, int], scale: complex, border: int = 0) -> _View:
    corners = scale * np.array([0, size[0], 1j * size[1], complex(*size)])
    # Few distinct sizes, as a network is planned for each.
    width, height = (
        32 * max(1, int(np.ceil((np.ptp(axis) + 2 * border - 0.01) / 32)))
        for axis in (corners.real, corners.imag)
    )
    return _View(scale, complex(width, height) / 2 - corners.mean(), (width, height))


def _fills(face: Face, size: tuple[int, int]) -> bool:
    return face.score >= _LOWEST_UNCONFIRMED_SCORE and side_of(face) >= _FILLING_SHARE * max(size)


def _with_face(faces: list[Face], new: Face) -> list[Face]:
    """Of two faces in one place, the likelier stays. Most faces are upright."""

    def merit(face: Face) -> float:
        cost = _TURNING_COST if face.score >= _SURE_SCORE else _UNSURE_TURNING_COST
        return face.score - cost * (abs(_roll(face)) > 1)

    rivals = [face for face in faces if is_same_place(face, new)]
    if any(merit(face) >= merit(new) for face in rivals):
        return faces
    return [*(face for face in faces if face not in rivals), new]


def _roll(face: Face) -> float:
    """The angle by which to turn the face upright."""
    return cmath.phase(to_template(face.landmarks)[0])


def _within(face: Face, size: tuple[int, int]) -> Face:
    return replace(face, box=tuple(np.clip(face.box, 0, size * 2).tolist()))
