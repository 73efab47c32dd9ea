# Give a supervisor that has no root its packages. After supervisor_find_python.sh.
# Given: requirements (one a line), and from_wheels: take them from the folder `wheels`.
umask 077
find_python || exit 0
mkdir -p "$root" || exit
venv=venv-$(printf '%s\n' "$python" "$python_version" "$requirements" | sha256sum | cut -c -12)

works() { with_variables "$1/bin/python" -IB -c 'import msgspec, paramiko, psutil'; }

# What it takes to reach the outside, for `notify` and for data in buckets.
print_environment() {
    local name
    for name in HOME USER LOGNAME SHELL PATH LANG TZ LD_LIBRARY_PATH {http,https,all,no}_proxy \
        {HTTP,HTTPS,ALL,NO}_PROXY SSL_CERT_{FILE,DIR} {REQUESTS,AWS}_CA_BUNDLE; do
        [ -z "${!name-}" ] || printf '%q ' "$name=${!name}"
    done
}

if ! works "$root/$venv" 2>/dev/null; then
    draft=$(mktemp -d "$root/draft-XXXXXX") || exit
    trap 'rm -rf "$draft"' EXIT
    make_venv "$draft/venv"
    find_pip "$draft/venv/bin/python" "$draft" "$root/wheels" || { say no-pip; exit 0; }
    source=()
    [ "$from_wheels" = 0 ] || source=(--isolated --no-index --find-links wheels)
    echo "$requirements" >"$draft/requirements.txt"
    if ! said=$(
        exec 2>&1
        cd "$root" && run_pip "$draft/venv" install --no-compile "${source[@]}" \
            --requirement "$draft/requirements.txt" && works "$draft/venv"
    ); then
        say pip-failed "$said"
        say platform "$(with_variables "$python" -IS -c '# clustertool
import json, platform, sys, sysconfig
libc, libc_version = platform.libc_ver()
print(json.dumps({
    "python": platform.python_version(), "machine": platform.machine(),
    "glibc": libc_version if libc == "glibc" else "", "abi_flags": sys.abiflags}))')"
        exit 0
    fi
    works "$root/$venv" 2>/dev/null || { rm -rf "${root:?}/$venv" && mv "$draft/venv" "$root/$venv"; } || exit
fi
rm -rf "$root/wheels"
echo "venv=$venv environment=($(with_variables print_environment))" >"$root/settings" && say ready
