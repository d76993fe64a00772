#!/usr/bin/env bash
# Sets up .venv, then runs ruff, mypy and the tests. Arguments go to pytest.
source "$(dirname "$0")/env.sh" dev
ruff check .
ruff format --check --quiet .
mypy
pytest -n 2 --dist loadfile --no-loadscope-reorder -q "$@"
