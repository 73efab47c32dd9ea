#!/bin/sh
# Get the Debian packages that the test lab needs. Without root or apt it does nothing, and
# the tests that need the lab are skipped with the reason.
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

missing=$(absent openssh-client openssl iproute2 util-linux procps netcat-openbsd tcsh fish git)
[ -n "$missing" ] || [ ! -x .lab/usr/sbin/sshd ] || exit 0
apt-get update -qq
libraries=$(apt-cache depends openssh-server | awk '$1 == "Depends:" && $2 ~ /^lib/ { print $2 }')
# shellcheck disable=SC2046,SC2086
apt-get install -qq -y --no-install-recommends $missing $(absent $libraries) >/dev/null

# Unpacked, not installed: installing it would add an account, write host keys to /etc/ssh and
# start a server on this machine.
download=$(mktemp -d)
trap 'rm -rf "$download"' EXIT
chmod 777 "$download"
(cd "$download" && apt-get download -qq openssh-server)
dpkg -x "$download"/openssh-server_*.deb .lab
