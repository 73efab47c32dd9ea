#!/usr/bin/env bash
# test-python.sh VERSION 'FOLDER...': run those tests under another Python, in .venv-VERSION.
set -euo pipefail
cd "$(dirname "$0")/.."
version=$1
python=$(.venv/bin/python -m tests.support.pythons "$version")
environment=$PWD/.venv-$version
[ -x "$environment/bin/python" ] || .venv/bin/uv venv --quiet --clear --python "$python" "$environment"
.venv/bin/uv pip install --quiet --python "$environment/bin/python" \
    --constraint requirements.lock --editable '.[test]'
VENV=$environment LABEL=$version exec scripts/run-tests.sh "${@:2}"
