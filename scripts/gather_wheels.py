"""Fill gpu-wheels/ with what check_gpu.sh needs on an x86-64 Linux machine that has only PyTorch.

Run this where pip reaches a registry, and copy the checkout with that folder.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

ROOT = Path(__file__).resolve().parents[1]
WITH_PYTORCH = {"torch", "torchvision", "numpy", "pillow"}
UNUSED_BY_THE_CHECK = {"faiss-cpu", "wandb"}
FOR_ITS_TESTS = ["pytest>=8", "hypothesis>=6.100"]
WITHOUT_WHEEL = "antlr4-python3-runtime==4.9.*"  # Hydra's parser. It is pure Python.
PLATFORMS = ["manylinux2014_x86_64", *(f"manylinux_2_{minor}_x86_64" for minor in range(17, 29))]


def requirements() -> list[Requirement]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = [*project["dependencies"], *project["optional-dependencies"]["demo"], *FOR_ITS_TESTS]
    left_out = WITH_PYTORCH | UNUSED_BY_THE_CHECK
    return [wanted for wanted in map(Requirement, lines) if wanted.name not in left_out]


def usable_versions(frozen: str) -> dict[str, str]:
    """What `pip freeze` lists, without the packages that are too old or too new for us."""
    pins = re.findall(r"^([\w.-]+)==(\S+)", frozen, re.MULTILINE)
    versions: dict[str, str] = {canonicalize_name(name): version for name, version in pins}
    for wanted in requirements():
        if wanted.name in versions and versions[wanted.name] not in wanted.specifier:
            del versions[wanted.name]
    return versions


def pip(*arguments: object) -> None:
    if subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, arguments)]).returncode:
        sys.exit("error: pip failed, for the reason above. gpu-wheels/ is as it was.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--python", default="3.12", help="that machine's version (default: %(default)s)")
    add("--installed", type=Path, metavar="FILE", help="its `pip freeze`, to gather less")
    arguments = parser.parse_args()
    present = usable_versions(arguments.installed.read_text() if arguments.installed else "")
    with tempfile.TemporaryDirectory() as scratch:
        pins = Path(scratch, "pins.txt")
        pins.write_text("".join(f"{name}=={version}\n" for name, version in present.items()))
        pip("wheel", "--no-deps", f"--wheel-dir={scratch}", WITHOUT_WHEEL)
        pip(
            *("download", f"--dest={scratch}", f"--find-links={scratch}", f"--constraint={pins}"),
            *("--only-binary=:all:", f"--python-version={arguments.python}"),
            *(f"--platform={platform}" for platform in PLATFORMS),
            *requirements(),
        )
        shutil.rmtree(folder := ROOT / "gpu-wheels", ignore_errors=True)
        folder.mkdir()
        for wheel in Path(scratch).glob("*.whl"):
            if parse_wheel_filename(wheel.name)[0] not in {*WITH_PYTORCH, *present}:
                shutil.copy(wheel, folder)
    sizes = [wheel.stat().st_size for wheel in folder.iterdir()]
    print(f"{folder} has {len(sizes)} wheels, {sum(sizes) / 2**20:.0f} MiB in all.")


if __name__ == "__main__":
    main()
