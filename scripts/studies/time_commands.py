"""Time the commands, and plain scripts that do the same on the same libraries.

Each figure is the processor time of a whole process, start-up included, on one thread.
"""

import argparse
import os
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

PLAIN_EMBED = """
import sys, numpy, onnxruntime
from pathlib import Path
from PIL import Image

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(sys.argv[1], options)
name, rows = session.get_inputs()[0].name, []
for path in sorted(Path(sys.argv[2]).rglob("*.jpg")):
    face = numpy.asarray(Image.open(path).convert("RGB"), "float32").transpose(2, 0, 1) / 127.5 - 1
    rows.append(sum(session.run(None, {name: x[None].copy()})[0] for x in (face, face[..., ::-1])))
numpy.save(sys.argv[3], numpy.concatenate(rows))
"""
FEW, MANY, ENROLLED = 50, 2000, 20


def seconds(*arguments: object) -> float:
    def spent() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = spent()
    environment = os.environ | {"OMP_NUM_THREADS": "1", "OPENCV_FOR_THREADS_NUM": "1"}
    command = [sys.executable, *map(str, arguments)]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True)
    if ended.returncode:
        sys.exit(ended.stderr)
    return spent() - before


def ours(*arguments: object) -> float:
    return seconds("-m", "recognition", *arguments)


def copy_of(paths: list[Path], folder: Path) -> Path:
    for path in paths:
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.parent.name)
    return folder


def report(task: str, own: float, other: float | None = None) -> None:
    beside = "| |" if other is None else f"| {other:.1f} | {own / other:.2f}"
    print(f"| {task} | {own:.1f} {beside} |", flush=True)


def time_sets(model: Path, faces: list[Path], scratch: Path) -> None:
    times = []
    for count in (FEW, MANY):
        folder = copy_of(faces[:count], scratch / f"faces{count}")
        own = ours("embed", model, folder, "--out", scratch / f"embedded{count}")
        plain = seconds("-c", PLAIN_EMBED, model, folder, scratch / "plain.npy")
        times.append((own, plain))
        report(f"`embed`, {count:,} faces", own, plain)
        report(
            f"`evaluate --all-pairs`, {count:,} faces",
            ours("evaluate", model, folder, "--all-pairs"),
        )
        report(
            f"`data pack`, {count:,} faces",
            ours("data", "pack", folder, scratch / f"packed{count}"),
        )
    own, plain = (1000 * (many - few) / (MANY - FEW) for few, many in zip(*times, strict=True))
    report("`embed`, each further 1,000 faces", own, plain)


def time_photographs(model: Path, photos: Path, detector: Path, scratch: Path) -> None:
    people = sorted(folder for folder in photos.iterdir() if folder.is_dir())[:ENROLLED]
    enrolled = [min(person.glob("*.jpg")) for person in people]
    gallery, finding = copy_of(enrolled, scratch / "gallery"), ("--detector", detector)
    report("`export --bundle`", ours("export", model, "--bundle", scratch / "app"))
    module, pair = scratch / "app" / "recognizer.py", enrolled[:2]
    report("`compare`", ours("compare", model, *pair, *finding), seconds(module, *pair, *finding))
    search = (pair[0], "--gallery", gallery, *finding)
    report(
        f"`identify`, {ENROLLED} people", ours("identify", model, *search), seconds(module, *search)
    )
    aligning = ours("data", "align", gallery, scratch / "aligned", *finding)
    report(f"`data align`, {ENROLLED} photographs", aligning)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="an ONNX file that takes (1, 3, 112, 112)")
    parser.add_argument("faces", type=Path, help=f"at least {MANY:,} aligned JPEGs, by person")
    parser.add_argument("photos", type=Path, help="photographs, by person")
    parser.add_argument("detector", type=Path, help="YuNet's file")
    arguments = parser.parse_args()
    faces = sorted(arguments.faces.glob("*/*.jpg"))
    if len(faces) < MANY:
        parser.error(f"{arguments.faces} has {len(faces):,} faces. Give {MANY:,} or more.")
    print("| task | seconds | the plain script's | ratio |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as scratch:
        time_sets(arguments.model, faces, Path(scratch))
        time_photographs(arguments.model, arguments.photos, arguments.detector, Path(scratch))


if __name__ == "__main__":
    main()
