#!/usr/bin/env bash
# run-tests.sh 'FOLDER...' [options for pytest]
# Runs the folders in $LANES pytest processes side by side (tests/support/lanes.py), with the Python
# of $VENV. Then it lists the wall and CPU seconds of each file, the most CPU last.
set -euo pipefail
cd "$(dirname "$0")/.."
folders=${1:?"usage: $0 'FOLDER...' [options for pytest]"}
shift
unset MAKEFLAGS MAKELEVEL MFLAGS # some tests run make
pytest=("${VENV:-.venv}/bin/python" -m pytest -o "testpaths=$folders" "$@")
[ -n "${LANES:-}" ] || exec "${pytest[@]}"

claims=$(mktemp -d)
jobs=()
finish() {
    for job in $(jobs -pr); do kill -INT -- "-$job" 2>/dev/null || true; done
    wait
    rm -rf "$claims"
}
trap finish EXIT

# Linux shares the processor between sessions, and every daemon that a test starts has its own. So
# each lane gets one too. It also gets back SIGINT, which jobs in the background ignore.
in_a_session='import os, signal, sys
os.setsid()
for number in signal.SIGINT, signal.SIGQUIT, signal.SIGPIPE:
    signal.signal(number, signal.SIG_DFL)
os.execvp(sys.argv[1], sys.argv[1:])'
prefixed='"$@" 2>&1 | { trap "" INT && while IFS= read -r line; do echo "[$0] $line"; done; }'
for lane in $(seq "$LANES"); do
    "${pytest[0]}" -c "$in_a_session" bash -o pipefail -c "$prefixed" "${LABEL:+$LABEL }$lane" \
        "${pytest[@]}" --lane="$lane" --claims="$claims" --no-header --durations 5 \
        -o console_output_style=times </dev/null &
    jobs+=($!)
done

status=0
for job in "${jobs[@]}"; do wait "$job" || status=$?; done
echo " wall s   CPU s  ${LABEL:-}"
find "$claims" -type f -exec cat {} + | sort -k 2 -n | awk '
    $1 >= 5 { print }
    { split($3, path, "/"); wall[path[2]] += $1; cpu[path[2]] += $2 }
    END { for (name in wall) printf "%7.1f %7.1f  all of tests/%s\n", wall[name], cpu[name], name }'
[ $status = 0 ] && echo "All lanes passed in $SECONDS s." || echo "A lane failed: look for FAILED above."
exit $status
