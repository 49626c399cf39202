import io
import sys

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps

from recognition import InputError, align_face
from recognition.data import ALIGNMENT_TEMPLATE, Photo, open_dataset, open_photo
from tests.data.makers import encoded
from tests.drawn_faces import draw
from tests.inference.album import heic


def scene(side):
    """A face of `side` pixels, on noise that makes the file large."""
    noise = np.random.default_rng(0).integers(0, 256, (1205, 1603, 3), np.uint8)
    picture = Image.fromarray(noise)
    picture.paste(draw(0, 0, size=side), (301, 103))
    return picture, (ALIGNMENT_TEMPLATE + 0.5) * side / 112 - 0.5 + [301, 103]


def error(face):
    expected = np.asarray(draw(0, 0, size=112), float)
    return np.abs(np.asarray(face) - expected)[4:-4, 4:-4].mean()


@pytest.mark.parametrize("side", [112, 300, 1000])
@pytest.mark.parametrize("orientation", [1, 3, 6, 7])
def test_a_large_turned_jpeg_gives_the_face_at_its_upright_landmarks(side, orientation):
    picture, points = scene(side)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    undo = {
        3: Image.Transpose.ROTATE_180,
        6: Image.Transpose.ROTATE_90,
        7: Image.Transpose.TRANSVERSE,
    }
    data = encoded(picture.transpose(undo[orientation]) if orientation > 1 else picture, exif=exif)
    photo = Photo(data, "photo")
    assert photo.size == picture.size == ImageOps.exif_transpose(Image.open(io.BytesIO(data))).size
    assert error(photo.aligned(points)) < 2.5 < error(photo.aligned(points + side / 50))


def test_a_large_face_is_not_aliased():
    stripes = Image.fromarray(np.tile(np.array([0, 255], np.uint8), (900, 450)))
    face = align_face(stripes, ALIGNMENT_TEMPLATE * 7)
    assert (face[:, 2:-2, 2:-2].float() - 127.5).abs().max() < 2


def test_a_path_a_picture_and_a_tensor_give_one_face(tmp_path):
    picture, points = scene(150)
    picture.save(tmp_path / "photo.bmp")
    tensor = torch.from_numpy(np.array(picture)).permute(2, 0, 1)
    first, *others = (
        align_face(form, points) for form in (tmp_path / "photo.bmp", picture, tensor)
    )
    assert (first.dtype, first.shape) == (torch.uint8, (3, 112, 112))
    assert all(torch.equal(first, other) for other in others)
    for wrong in (tensor.float(), tensor.permute(1, 2, 0), np.array(picture), None):
        with pytest.raises(InputError, match="a uint8 RGB tensor"):
            align_face(wrong, points)


def test_heic_and_tiff_are_read_and_the_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "ann").mkdir()
    (tmp_path / "ann" / "1.HEIC").write_bytes(heic(draw(0, 0, size=112), None))
    draw(0, 0, size=112).save(tmp_path / "ann" / "2.tiff", compression="tiff_lzw")
    dataset = open_dataset(tmp_path)
    assert [error(dataset.picture(index)) < 2 for index in range(2)] == [True, True]
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(InputError, match=r"1\.HEIC cannot be read.*'heic' extra"):
        dataset.picture(0)


@pytest.mark.parametrize("side", [17000, 60000])
def test_a_photograph_past_the_limit_is_refused_before_it_is_decoded(side):
    data = bytearray(encoded(draw(0, 0)))
    frame = data.index(b"\xff\xc0") + 5
    data[frame : frame + 4] = side.to_bytes(2) * 2
    with pytest.raises(InputError, match=r"limit \w+ 268,435,456"):
        Photo(bytes(data), "photo").picture()


def test_a_phones_200_megapixels_are_read():
    photo = Photo(encoded(Image.new("L", (16320, 12240), 99)), "photo")
    assert (photo.size, photo.thumbnail(64).getpixel((9, 9))) == ((16320, 12240), (99,) * 3)


def test_a_folder_is_called_a_folder(tmp_path):
    with pytest.raises(InputError, match="is a folder, and not an image"):
        open_photo(tmp_path)
