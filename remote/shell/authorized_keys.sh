# Run remote/authorized_keys.py, writing no file. Given: source, request; the arguments are Pythons.
for python; do
    "$python" -IS -c '# clustertool
import sys; sys.exit(sys.version_info < (3, 8))' 2>/dev/null || continue
    printf %s "$request" | "$python" -IS -c "$source"
    exit
done
echo 'found no Python 3.8 or later. Name one under `python:` in the cluster file' >&2
exit 1
