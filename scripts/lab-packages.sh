#!/bin/sh
# Get the Debian packages and the wheels that the test lab needs. Without root or apt it does
# nothing, and the tests that need the lab are skipped with the reason.
set -eu
[ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || exit 0
cd "$(dirname "$0")/.."
export DEBIAN_FRONTEND=noninteractive

absent() {
    for package; do
        dpkg-query -W -f '${Status}\n' "$package" 2>/dev/null | grep -q 'ok installed' ||
            echo "$package"
    done
}

missing=$(absent openssh-client openssl iproute2 util-linux procps netcat-openbsd tcsh fish git \
    python3-venv zsh)
if [ -n "$missing" ] || ! ls .lab/usr/sbin/sshd .lab/usr/bin/sudo .lab/usr/sbin/cron >/dev/null 2>&1; then
    apt-get update -qq
    libraries=$(apt-cache depends openssh-server sudo cron |
        awk '$1 == "Depends:" && $2 ~ /^lib/ { print $2 }')
    # shellcheck disable=SC2046,SC2086
    apt-get install -qq -y --no-install-recommends $missing $(absent $libraries) >/dev/null

    # Unpacked, not installed: installing them would add an account, write host keys to /etc/ssh,
    # start a server and grant rights on this machine.
    download=$(mktemp -d)
    trap 'rm -rf "$download"' EXIT
    chmod 777 "$download"
    (cd "$download" && apt-get download -qq openssh-server sudo cron)
    for package in "$download"/*.deb; do dpkg -x "$package" .lab; done
fi

# Instances have no index to install from, and run Debian's Python, whose wheels may differ from
# the ones in .venv. They also copy pip from the seed, which is quicker than installing it.
dependencies=$(sed -n '/^dependencies = \[/,/^\]/s/^ *"\([^"]*\)".*/\1/p' pyproject.toml
    sed -n 's/^search = //p' pyproject.toml | grep -o '"[^"]*"' | tr -d '"')
wanted=$({ /usr/bin/python3 -V; echo "$dependencies"; cat requirements.lock; } | cksum)
if [ "$wanted" != "$(cat .lab/wheelhouse/filled 2>/dev/null)" ]; then
    rm -rf .lab/seed .lab/wheelhouse .lab/preinstalled
    /usr/bin/python3 -m venv .lab/seed
    echo "$dependencies" | .lab/seed/bin/python -m pip download --quiet --only-binary :all: \
        --dest .lab/wheelhouse --constraint requirements.lock --requirement /dev/stdin
    echo "$wanted" >.lab/wheelhouse/filled
fi

# For the lab hosts' quick pip: all the wheels, installed once and compiled.
if [ ! -d .lab/preinstalled ]; then
    rm -rf .lab/preinstalled.new
    (umask 022 && .lab/seed/bin/python -m pip install --quiet --no-index --no-deps \
        --target .lab/preinstalled.new .lab/wheelhouse/*.whl)
    mv .lab/preinstalled.new .lab/preinstalled
fi
