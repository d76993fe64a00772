#!/usr/bin/env bash
# Installs the last commit as users do, from a wheel and then from a git URL. Outside the checkout, each install
# trains, evaluates and exports.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
unset PYTHONPATH

"${PYTHON:-python3}" -m venv venv
PATH=$scratch/venv/bin:$PATH
url=git+file://$checkout@$(git -C "$checkout" rev-parse HEAD)
pip wheel --quiet --no-deps --wheel-dir wheels "$url"

mkdir configs
cp "$checkout"/configs/quickstart.* configs
for source in wheels/*.whl "$url"; do
    pip install --quiet --no-compile torch==2.13.0 "$source"
    loratune train configs/quickstart.yaml max_steps=2 batch_size=4 sample_replies=0
    loratune eval out/quickstart max_eval_examples=2
    loratune export out/quickstart out/served
    ls out/served/*.gguf out/served/Modelfile
    echo "Works when installed from $source"

    pip uninstall --quiet --yes loratune
    rm -r out
done
