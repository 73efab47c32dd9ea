#!/usr/bin/env bash
# install.sh quick|all: fill .venv with what `make test` needs, or with all of requirements.lock.
# uv does most of it, being several times faster. pip then adds what is missing, so that its own
# settings still hold: an index that only it knows, or a CPU build of torch.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
pip=(.venv/bin/python -m pip install --quiet --constraint requirements.lock)
uv=(.venv/bin/uv pip install --quiet --compile-bytecode --python .venv/bin/python)

# Debian's Python comes without ensurepip, so its own pip may have to seed the environment.
[ -x .venv/bin/pip ] || "$python" -m venv .venv >/dev/null 2>&1 || {
    "$python" -m venv --without-pip .venv
    "$python" -m pip --python .venv/bin/python install --quiet pip
}
[ -x .venv/bin/uv ] || "${pip[@]}" uv

if [ "$1" = quick ]; then
    "${uv[@]}" --constraint requirements.lock --editable '.[test]' ||
        "${pip[@]}" --editable '.[test]'
else
    grep -v '^torch==' requirements.lock | "${uv[@]}" --no-deps --requirement - || true
    "${pip[@]}" --requirement requirements.lock
    "${pip[@]}" --no-deps --editable .
fi
