"""The kinds of photograph in a phone's album, made from a 250×250 one with a face in the middle."""

import io

from PIL import ExifTags, Image, ImageFilter

from tests.data.makers import encoded

BICUBIC = Image.Resampling.BICUBIC


def in_scene(picture, size, side, place=(0.5, 0.4)):
    """The picture at `side` pixels, before a blurred wall of its own corner's colours."""
    wall = picture.crop((0, 0, 40, 30)).filter(ImageFilter.GaussianBlur(2))
    scene = wall.resize(size, Image.Resampling.NEAREST if size[0] > 5000 else BICUBIC)
    corner = [round(share * own - side / 2) for share, own in zip(place, size, strict=True)]
    scene.paste(picture.resize((side, side), BICUBIC), corner)
    return scene


def exif_rotated(picture, other):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return encoded(in_scene(picture, (1200, 1600), 900).rotate(90, expand=True), exif=exif)


def heic(picture, other):
    import pillow_heif

    file = io.BytesIO()
    pillow_heif.from_pillow(picture).save(file, quality=80, enc_params={"preset": "ultrafast"})
    return file.getvalue()


def several(picture, other):
    scene = in_scene(picture, (1600, 1200), 700)
    for corner in ((20, 500), (1180, 300)):
        scene.paste(other.resize((400, 400), BICUBIC), corner)
    return encoded(scene)


def turned(degrees):
    return lambda picture, other: encoded(picture.rotate(degrees, BICUBIC), quality=90)


# Each takes the photograph and one of somebody else.
KINDS = {
    "12 megapixels": lambda own, _: encoded(in_scene(own, (4000, 3000), 2400)),
    "100 megapixels": lambda own, _: encoded(in_scene(own, (11600, 8700), 4000)),
    "EXIF rotation": exif_rotated,
    "sideways left": turned(90),
    "sideways right": turned(-90),
    "upside down": turned(180),
    "tilted 30": turned(30),
    "tilted 50": turned(-50),
    "close-up": lambda own, _: encoded(own.crop((75, 70, 175, 190)).resize((1500, 1800), BICUBIC)),
    "far": lambda own, _: encoded(in_scene(own, (4000, 3000), 120, (0.3, 0.6)), quality=90),
    "several": several,
    "HEIC": heic,
    "TIFF": lambda own, _: encoded(own, "TIFF", compression="tiff_lzw"),
}
