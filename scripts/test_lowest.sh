#!/usr/bin/env bash
# Runs the first stage's tests with each dependency at its lower bound in pyproject.toml, in .venv-lowest.
#   [PYTHON=python3.12] test_lowest.sh [arguments for pytest]
set -euo pipefail
cd "$(dirname "$0")/.."
unset PYTHONDONTWRITEBYTECODE  # or every new process would compile each module that it imports

venv=.venv-lowest
[ -x "$venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$venv"
export PATH="$PWD/$venv/bin:$PATH"

python > "$venv/bounds.txt" << 'PYTHON'
import re
import tomllib

with open("pyproject.toml", "rb") as file:
    project = tomllib.load(file)["project"]
left_out = ("dev", "hybrids")  # the second is for NVIDIA cards, and has a bound of its own on transformers
extras = [needs for name, needs in project["optional-dependencies"].items() if name not in left_out]
for requirement in sum(extras, project["dependencies"]):
    bound = re.match(r"([\w-]+)>=([\d.]+)", requirement)
    if bound:
        print(f"{bound[1]}=={bound[2]}")
PYTHON
python -m pip install --quiet --no-compile --requirement "$venv/bounds.txt" --editable ".[dev]"
pytest -n 2 --dist loadfile --no-loadscope-reorder -q "$@"
