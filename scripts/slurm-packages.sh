#!/bin/sh
# Unpack Debian's Slurm and MUNGE into .lab/slurm. Without root or apt it does nothing, and the
# tests that need them are skipped with the reason.
#
# Nothing is installed: that would add accounts and start daemons on this machine. Lab hosts lay
# the folder over /usr in namespaces of their own.
set -eu
[ "$(id -u)" = 0 ] && command -v apt-get >/dev/null || exit 0
cd "$(dirname "$0")/.."
umask 022

packages='slurmctld slurmd slurm-client slurm-wlm-basic-plugins munge'
[ "$(cat .lab/slurm/packages 2>/dev/null)" != "$packages" ] || exit 0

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
# shellcheck disable=SC2086
private_apt install -y --download-only --reinstall --no-install-recommends $packages >/dev/null

tree=.lab/slurm.new
rm -rf $tree
for folder in bin sbin lib; do
    mkdir -p $tree/usr/$folder
    ln -s usr/$folder $tree/$folder
done
for archive in "$scratch"/cache/archives/*.deb; do
    dpkg-deb --fsys-tarfile "$archive" | tar -x --keep-directory-symlink -C $tree
done
echo "$packages" >$tree/packages
rm -rf .lab/slurm
mv $tree .lab/slurm
