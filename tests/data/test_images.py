import gc
import struct
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from PIL import Image

from recognition.data import normalize_images, open_images
from recognition.data.images import MAX_IMAGE_BYTES, decode_image
from recognition.errors import InputError
from tests.data.makers import chw, drawn, encoded, write_files, write_rec


def rotated_jpeg():
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(drawn(0, (40, 24)), exif=exif)


@pytest.mark.parametrize("size", [(112, 112), (37, 301), (1, 1)])
@pytest.mark.parametrize(
    "options",
    [{}, {"progressive": True}, {"optimize": True}, {"subsampling": 0}, {"keep_rgb": True}],
)
def test_the_jpeg_shortcut_gives_pillows_pixels(size, options):
    data = encoded(drawn(1, size), **options)
    np.testing.assert_array_equal(np.asarray(decode_image(data, "x")).transpose(2, 0, 1), chw(data))


def test_ordinary_jpegs_take_the_shortcut(monkeypatch):
    data = encoded(drawn(1))
    monkeypatch.delattr(Image, "open")
    assert decode_image(data, "x").size == (112, 112)


@pytest.mark.parametrize(
    ("name", "kind", "mode", "tolerance"),
    [
        ("a.JPG", "JPEG", "RGB", 2),
        ("a.jpeg", "JPEG", "CMYK", 2),
        ("a.png", "PNG", "RGBA", 0),
        ("a.png", "PNG", "P", 0),
        ("a.ppm", "PPM", "RGB", 0),
        ("a.Bmp", "BMP", "RGB", 0),
        ("顔.webp", "WEBP", "RGB", 3),
        ("really_png.jpg", "PNG", "RGB", 0),
    ],
)
def test_colours_are_rgb(tmp_path, name, kind, mode, tolerance):
    picture = Image.new("RGB", (16, 16), (204, 102, 51)).convert(mode)
    image = open_images(write_files(tmp_path, {name: encoded(picture, kind)}) / name).image(0)
    np.testing.assert_allclose(image[:, 8, 8], (204, 102, 51), atol=tolerance)


@pytest.mark.parametrize(
    "data",
    [
        encoded(Image.new("L", (1, 1), 100), "PPM"),
        encoded(Image.new("LA", (1, 1), (100, 7)), "PNG"),
        encoded(Image.new("I;16", (1, 1), 100 * 257), "PNG"),
        b"P5 1 1 65535 " + struct.pack(">H", 100 * 257),
        b"P5 1 1 1023 " + struct.pack(">H", 402),
    ],
)
def test_grey_of_any_depth_is_scaled(data):
    assert decode_image(data, "x").getpixel((0, 0)) == (100, 100, 100)


def test_exif_turns_loose_files_but_not_records(tmp_path):
    data = rotated_jpeg()
    loose = open_images(write_files(tmp_path / "loose", {"a.jpg": data})).image(0)
    np.testing.assert_array_equal(loose, np.rot90(chw(data), -1, (1, 2)))
    packed = open_images(write_rec(tmp_path / "rec", [0], [data])).image(0)
    np.testing.assert_array_equal(packed, chw(data))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP", "PPM"])
def test_a_truncated_image_is_unreadable(kind):
    data = encoded(drawn(0), kind)
    with pytest.raises(InputError, match="here cannot be read"):
        decode_image(data[: len(data) * 2 // 3], "here")


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "BMP", "WEBP"])
def test_a_damaged_image_is_freed_without_the_garbage_collector(kind):
    data = encoded(drawn(1), kind)[:-200]
    gc.collect()
    gc.disable()
    try:
        with pytest.raises(InputError):
            decode_image(data, "x")
        assert gc.collect() == 0
    finally:
        gc.enable()


def test_limits_are_checked_before_reading(tmp_path):
    huge = encoded(drawn(0)).replace(struct.pack(">BHH", 8, 112, 112), b"\x08" + b"\x23\x28" * 2)
    for data in (huge, b"P5 9000 9000 255 "):
        with pytest.raises(InputError, match="9000×9000 pixels, and the limit"):
            decode_image(data, "x")
    with (tmp_path / "a.jpg").open("wb") as file:
        file.truncate(MAX_IMAGE_BYTES + 1)
    with pytest.raises(InputError, match="the limit for an image"):
        open_images(tmp_path).image(0)


def test_normalisation_spans_minus_one_to_one():
    result = normalize_images(torch.tensor([0, 51, 255], dtype=torch.uint8))
    torch.testing.assert_close(result, torch.tensor([-1, -0.6, 1]), rtol=0, atol=1e-7)


@pytest.mark.parametrize("size", [(1, 2**16 + 1), (2**16 + 1, 1)])
def test_a_thread_of_pixels_is_refused(tmp_path, size):
    write_files(tmp_path, {"a.png": encoded(Image.new("1", size), "PNG")})
    with pytest.raises(InputError, match="a side may have 65,536"):
        open_images(tmp_path).image(0)


@pytest.mark.parametrize(
    ("size", "wanted", "is_aligned"),
    [((112, 112), 56, 1), ((92, 112), 112, 1), ((160, 160), 160, 1), ((113, 90), 112, 0)],
)
def test_only_a_small_image_is_taken_for_an_aligned_face(tmp_path, size, wanted, is_aligned):
    images = open_images(write_files(tmp_path, {"0.png": encoded(drawn(0, size), "PNG")}))
    assert images.image(0, wanted).shape == (3, wanted, wanted)
    with nullcontext() if is_aligned else pytest.raises(InputError, match=r"113×90.*Say which"):
        images.image(0, wanted, "Say which.")


@pytest.mark.parametrize("bits", [8, 10, 12, 14, 16])
def test_grey_levels_in_the_low_bits_of_sixteen_are_not_lost(bits):
    levels = np.arange(200, dtype=np.uint16).reshape(10, 20)
    picture = decode_image(encoded(Image.fromarray(levels << (bits - 8)), "PNG"), "image")
    np.testing.assert_array_equal(np.asarray(picture)[..., 0], levels)


def test_a_panorama_needs_no_end_marker_but_a_file_that_is_cut_short_does():
    whole = encoded(drawn(0, (200, 200)), "JPEG")
    trailer = b"\0\0\0\x18ftypmp42" + np.random.default_rng(0).bytes(9000) + b"SEFT"
    for data in (whole + trailer, whole[:-2] + trailer):
        assert decode_image(data, "a").tobytes() == decode_image(whole, "b").tobytes()
    with pytest.raises(InputError, match="cannot be read"):
        decode_image(whole[: len(whole) // 2], "a")
