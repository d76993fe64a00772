# Sourced by the other scripts: makes .venv with loratune and the extras in $1, unless it is up to date.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
stamp=".venv/installed-${1:-base}"
if ! cmp -s pyproject.toml "$stamp"; then
    [ -x .venv/bin/python ] || "${PYTHON:-python3}" -m venv .venv
    # The version that the tests run on. On Linux, pip's build of it includes CUDA.
    .venv/bin/python -m pip install --quiet "torch==2.13.0" --editable ".${1:+[$1]}"
    cp pyproject.toml "$stamp"
fi
export PATH="$PWD/.venv/bin:$PATH"
