#!/bin/sh
# unpack-packages.sh NAME 'PACKAGE ...': unpack Debian's packages into .lab/NAME. Without root or
# apt it does nothing, and the tests that need them are skipped with the reason.
#
# Nothing is installed: that would add accounts and start servers on this machine. The tests lay
# the folder over /usr in namespaces of their own.
set -eu
[ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || exit 0
cd "$(dirname "$0")/.."
umask 022

tree=.lab/$1
packages=$2
[ "$(cat "$tree/packages" 2>/dev/null)" != "$packages" ] || exit 0

scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
chmod 755 "$scratch"
mkdir -p "$scratch/lists/partial" "$scratch/cache/archives/partial"
# With lists and a cache of its own, apt needs none of the locks that another apt may hold.
private_apt() {
    apt-get -qq -o Dir::State::Lists="$scratch/lists" -o Dir::Cache="$scratch/cache" \
        -o Debug::NoLocking=true "$@"
}
private_apt update
if ! private_apt --simulate install "${packages%% *}" >/dev/null 2>&1; then
    echo "apt has no ${packages%% *} for this machine; the tests that need it will be skipped" >&2
    exit 0
fi
# shellcheck disable=SC2086
private_apt install -y --download-only --reinstall --no-install-recommends $packages >/dev/null

draft=$tree.new
rm -rf "$draft"
for folder in bin sbin lib; do
    mkdir -p "$draft/usr/$folder"
    ln -s "usr/$folder" "$draft/$folder"
done
for archive in "$scratch"/cache/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$archive" | tar -x --keep-directory-symlink -C "$draft"
done
echo "$packages" >"$draft/packages"
rm -rf "$tree"
mv "$draft" "$tree"
