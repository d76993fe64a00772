#!/usr/bin/env bash
# Sets up .venv, trains the quickstart, and shows a reply before and after.
source "$(dirname "$0")/env.sh" ""
loratune train configs/quickstart.yaml "$@"
