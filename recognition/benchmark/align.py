"""`data align` against OpenCV's own single pass of detection and cropping, on 1 and 2 workers."""

import itertools
import os
import resource
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from recognition.benchmark.measure import median_ratio, process_peak_bytes, seconds_of
from recognition.curation.align import align_album
from recognition.data import ALIGNMENT_TEMPLATE, open_images
from recognition.errors import check_range, import_extra
from recognition.inference.detector import FaceDetector
from recognition.inference.finder import scan_photos
from recognition.inference.yunet import YuNet


@dataclass(frozen=True)
class AlignResult:
    method: str
    workers: int
    photographs: int
    milliseconds_each: float
    times_opencv: float
    gain_over_one_worker: float
    peak_gb: float  # of the largest process so far


def single_pass(photos: list[Path], detector: Path, out: Path, workers: int) -> None:
    cv2 = import_extra("cv2", "detect")
    network = cv2.FaceDetectorYN.create(str(detector), "", (32, 32), 0.5)
    template = ALIGNMENT_TEMPLATE.astype("float32")
    out.mkdir()

    def crop(index: int) -> None:
        picture = cv2.imread(str(photos[index]))
        network.setInputSize(picture.shape[1::-1])
        if (faces := network.detect(picture)[1]) is not None:
            points = max(faces, key=lambda face: face[2] * face[3])[4:14].reshape(5, 2)
            matrix = cv2.estimateAffinePartial2D(points, template, method=cv2.LMEDS)[0]
            cv2.imwrite(str(out / f"{index}.jpg"), cv2.warpAffine(picture, matrix, (112, 112)))

    list(scan_photos(crop, len(photos), "OpenCV", workers))


def measure_align(
    photos: Path, detector: Path | None, copies: int, repeats: int
) -> Iterator[list[AlignResult]]:
    check_range("--copies", copies, at_least=1)
    network = YuNet(detector)
    with tempfile.TemporaryDirectory() as folder:
        album, out = Path(folder, "album"), Path(folder, "out")
        for number in range(copies):
            shutil.copytree(photos.resolve(), album / str(number), copy_function=os.symlink)
        listed = open_images(album)
        paths = [album / listed.image_name(index) for index in range(len(listed))]
        methods: dict[str, Callable[..., object]] = {
            "OpenCV": partial(single_pass, paths, network.path, out),
            "ours": partial(align_album, album, out, FaceDetector(find=network)),
        }
        times: dict[tuple[str, int], list[float]] = {}
        for _, workers, name in itertools.product(range(repeats), (1, 2), methods):
            work = partial(methods[name], workers=workers)
            times.setdefault((name, workers), []).append(seconds_of(work, torch.device("cpu")))
            shutil.rmtree(out)
    peak = max(process_peak_bytes(), 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    yield [
        AlignResult(
            name,
            workers,
            len(paths),
            1000 * statistics.median(seconds) / len(paths),
            median_ratio(seconds, times["OpenCV", workers]),
            median_ratio(times[name, 1], seconds),
            peak / 1e9,
        )
        for (name, workers), seconds in times.items()
    ]
