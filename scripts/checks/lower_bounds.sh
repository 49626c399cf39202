#!/usr/bin/env bash
# Runs the tests with every direct dependency at its lower bound. It downloads them, about 4 GB.
#
# scripts/checks/lower_bounds.sh FOLDER [PYTEST_ARGUMENT...]
set -euo pipefail

folder=$(realpath -m "${1:?Name a folder for the environment.}")
cd "$(dirname "$0")/../.."
python3 -m venv "$folder"
export PATH="$folder/bin:$PATH"
python - >"$folder/bounds.txt" <<'PYTHON'
import re, tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
extras = [own for name, own in project["optional-dependencies"].items() if name != "lint"]
for requirement in sum(extras, project["dependencies"]):
    if bound := re.match(r"([\w-]+)>=([\d.]+)", requirement):
        print(f"{bound[1]}=={bound[2]}")
PYTHON
pip install --quiet -c "$folder/bounds.txt" -e ".[test]"
pytest "${@:2}"
