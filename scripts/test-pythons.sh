#!/usr/bin/env bash
# Run the quick tests under the oldest and the newest supported Python, or under the ones named.
# Each gets all of the lock but torch, whose usual build is several gigabytes.
set -euo pipefail
cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- 3.10 3.13

for version; do
    python=$(.venv/bin/python -m tests.support.pythons "$version")
    environment=$PWD/.venv-$version
    [ -x "$environment/bin/python" ] || .venv/bin/uv venv --quiet --clear --python "$python" "$environment"
    install=(.venv/bin/uv pip install --quiet --no-deps --python "$environment/bin/python")
    grep -v '^torch==' requirements.lock | "${install[@]}" --requirement -
    "${install[@]}" --editable .
    echo "Python $version"
    VENV=$environment scripts/run-tests.sh quick
done
