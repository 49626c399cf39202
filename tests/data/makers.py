"""Small data sets for the tests, written without the code under test where that matters."""

import io
import json
import struct
import tarfile
import zipfile

import numpy as np
from PIL import Image

from recognition.data.text.columns import ListOptions
from recognition.data.text.image_lists import ImageList
from recognition.data.text.landmarks import LandmarkFile
from recognition.data.text.paths import Places, leading_path


def drawn(seed, size=(112, 112)):
    """A smooth colour picture that differs for every seed and is not symmetric."""
    cells = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return Image.fromarray(cells).resize(size, Image.Resampling.BICUBIC)


def encoded(picture, kind="JPEG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def chw(data):
    """What Pillow's ordinary route makes of encoded bytes."""
    return np.asarray(Image.open(io.BytesIO(data)).convert("RGB")).transpose(2, 0, 1)


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def people(counts, size=(112, 112)):
    """{"ann/1.jpg": bytes, ...} for {"ann": 2, ...}."""
    names = [f"{who}/{shot + 1}.jpg" for who, count in counts.items() for shot in range(count)]
    return {name: encoded(drawn(seed, size)) for seed, name in enumerate(names)}


def record(label, payload):
    data = struct.pack("<IfQQ", 0, label, 0, 0) + payload
    return struct.pack("<II", 0xCED7230A, len(data)) + data + bytes(-len(data) % 4)


def write_rec(folder, labels, payloads=None):
    payloads = payloads or [encoded(drawn(i, (16, 16))) for i in range(len(labels))]
    records = [record(*entry) for entry in zip(labels, payloads, strict=True)]
    offsets = np.cumsum([0, *map(len, records[:-1])])
    idx = "".join(f"{key}\t{offset}\n" for key, offset in enumerate(offsets))
    return write_files(folder, {"train.rec": b"".join(records), "train.idx": idx})


def write_tar(path, members):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in members.items():
            stored = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(stored)
            archive.addfile(member, io.BytesIO(stored))
    return path


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def write_parquet(path, files, labels, names=None):
    """In the layout of Hugging Face's image data sets."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    images = [{"bytes": content, "path": name} for name, content in files.items()]
    table = pa.table({"image": images, "label": labels})
    if names:
        features = {"image": {"_type": "Image"}, "label": {"names": names, "_type": "ClassLabel"}}
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = table.replace_schema_metadata(metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(table, path, row_group_size=3)
    return path


def identities(dataset):
    return [dataset.class_names[label] for label in dataset.labels]


def names(images):
    return [images.image_name(index) for index in range(len(images))]


def read_landmarks(path):
    places = Places(path)
    entries = LandmarkFile(path, lambda fields: places.holds(leading_path(fields))).entries()
    return {name: np.reshape(points, (5, 2)) for name, points in entries}


def read_image_list(path):
    return ImageList(path, ListOptions()).entries()
