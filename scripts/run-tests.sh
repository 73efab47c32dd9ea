#!/usr/bin/env bash
# run-tests.sh quick|labs [options for pytest]
# With no options, lanes run side by side (tests/support/lanes.py).
set -euo pipefail
cd "$(dirname "$0")/.."
case ${1-} in
quick) folders='tests/unit tests/local' lanes=2 ;;
labs) folders='tests/simulation tests/lab tests/aws' lanes=3 ;;
*) echo "usage: $0 quick|labs [options for pytest]" >&2 && exit 2 ;;
esac
shift
[ $# -eq 0 ] || lanes=1
lanes=${LANES:-$lanes}
pytest=("${VENV:-.venv}/bin/python" -m pytest -o "testpaths=$folders" --durations 10 "$@")
[ "$lanes" -gt 1 ] || exec "${pytest[@]}"

claims=$(mktemp -d)
jobs=()
finish() {
    for job in $(jobs -pr); do kill -INT -- "-$job" 2>/dev/null || true; done
    wait
    rm -rf "$claims"
}
trap finish EXIT

set -m # or jobs in the background would ignore SIGINT, which some tests send
for lane in $(seq "$lanes"); do
    (
        "${pytest[@]}" --lane="$lane" --claims="$claims" --no-header \
            -o console_output_style=times 2>&1 |
            { trap '' INT && while IFS= read -r line; do echo "[$lane] $line"; done; }
    ) </dev/null &
    jobs+=($!)
done
set +m

status=0
for job in "${jobs[@]}"; do wait "$job" || status=$?; done
[ $status = 0 ] && echo "All lanes passed in $SECONDS s." || echo "A lane failed: look for FAILED above."
exit $status
