"""`data align` against OpenCV's own single pass of detection and cropping, on 1 and 2 workers."""

import itertools
import os
import resource
import shutil
import statistics
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from recognition.benchmark.measure import Row, median_ratio, process_peak_bytes, timed
from recognition.curation.align import align_album
from recognition.data import ALIGNMENT_TEMPLATE, open_images
from recognition.errors import check_range, import_extra
from recognition.inference.detector import FaceDetector
from recognition.inference.finder import scan_photos
from recognition.inference.yunet import YuNet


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
) -> Iterator[list[Row]]:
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
            _, seconds = timed(partial(methods[name], workers=workers))
            times.setdefault((name, workers), []).append(seconds)
            shutil.rmtree(out)
    peak = max(process_peak_bytes(), 1024 * resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    yield [
        {
            "method": name,
            "workers": workers,
            "photographs": len(paths),
            "milliseconds_each": 1000 * statistics.median(rounds) / len(paths),
            "times_opencv": median_ratio(rounds, times["OpenCV", workers]),
            "gain_over_one_worker": median_ratio(times[name, 1], rounds),
            "peak_gb": peak / 1e9,  # of the largest process so far
        }
        for (name, workers), rounds in times.items()
    ]
