"""Drawn photographs whose faces a stand-in for YuNet finds by the colours of their landmarks."""

import numpy as np
import torch
from PIL import Image, ImageDraw
from scipy import ndimage

from recognition.data import ALIGNMENT_TEMPLATE, align_face, normalize_images
from recognition.inference.yunet import Face
from recognition.models import save_model
from tests.drawn_faces import SIZE, TINY, draw, settled_backbone

# No drawn face has such pure colours.
MARKS = np.array([(255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 0), (255, 0, 255)])


def marked_face(person, shot):
    face = draw(person, shot, size=112).point(lambda level: 80 + level * 3 // 8)
    for point, color in zip(ALIGNMENT_TEMPLATE.round().tolist(), MARKS.tolist(), strict=True):
        ImageDraw.Draw(face).circle(point, 3, tuple(color))
    return face


def photograph(*faces):
    """Each face is (person, shot). The first stands in the middle, and the second beside it."""
    photo = Image.new("RGB", (400, 160), "grey")
    for face, left in zip(faces, (144, 10, 280), strict=False):
        photo.paste(marked_face(*face), (left, 24))
    return photo


def write_album(folder, photos):
    for name, faces in photos.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        photograph(*faces).save(folder / name, "PNG")
    return folder


@torch.no_grad()
def write_marks_model(folder):
    """Its statistics are those of marked faces, so that the marks make no two people alike."""
    backbone = settled_backbone(TINY).train()
    faces = [align_face(marked_face(100 + n, 0), ALIGNMENT_TEMPLATE, SIZE) for n in range(64)]
    backbone(normalize_images(torch.stack(faces)))
    folder.mkdir(parents=True)
    save_model(folder, backbone, TINY)
    return folder


class MarkFinder:
    digest = "marks"

    def __init__(self, path=None):
        self.looks = 0

    def keep_at_hand(self):
        pass

    def __call__(self, picture):
        self.looks += 1
        pixels = np.asarray(picture)
        codes = (pixels > 200) @ np.array([1, 2, 4]) * ((pixels > 200) | (pixels < 60)).all(axis=2)
        spots = []
        for code in (MARKS // 255) @ [1, 2, 4]:
            labels, count = ndimage.label(codes == code)
            if not count:
                return []
            spots.append(np.array(ndimage.center_of_mass(labels > 0, labels, range(1, count + 1))))
        faces = []
        for nose in spots[2]:
            near = [own[np.linalg.norm(own - nose, axis=1).argmin()] for own in spots]
            points, half = np.array(near)[:, ::-1], 1.2 * np.linalg.norm(near[0] - near[1])
            (ax, ay), (bx, by) = points[1] - points[0], points[2] - points[0]
            if ax * by < ay * bx:  # A mirror image: the eye on the left comes first.
                points = points[[1, 0, 2, 4, 3]]
            faces.append(Face((*(points[2] - half), *(points[2] + half)), points, 0.95))
        return faces
