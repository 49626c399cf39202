"""How much the process's peak memory grows for each line of a file of landmarks.

python scripts/studies/measure_landmarks.py 250000
"""

import argparse
import tempfile
from pathlib import Path

import psutil

from recognition.benchmark.measure import in_new_process, process_peak_bytes
from recognition.data.formats.files import ImageFiles
from recognition.data.index.names import LazyNames
from recognition.data.text.landmarks import landmarks_for

POINTS = "38.29 51.69 73.53 51.50 56.02 71.73 41.54 92.36 70.72 92.20"


def image_name(index: int) -> str:
    return f"0_0_{index // 20:07}/0_{index}.jpg"


def bytes_a_line(path: Path, count: int) -> float:
    before = psutil.Process().memory_info().rss
    landmarks_for(ImageFiles(path.parent, LazyNames(count, image_name)), path)
    return (process_peak_bytes() - before) / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lines", type=int)
    parser.add_argument("--prefix", default="", help="makes the file's paths longer than the set's")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "landmarks.txt")
        with path.open("w") as file:
            names = map(image_name, range(arguments.lines))
            file.writelines(f"{arguments.prefix}{name} {POINTS}\n" for name in names)
        print(f"{in_new_process(bytes_a_line, path, arguments.lines):.1f} bytes a line")


if __name__ == "__main__":
    main()
