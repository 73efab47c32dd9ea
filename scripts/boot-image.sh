#!/bin/sh
# Build .lab/boot.img, a Debian disk with systemd and cloud-init for the boot test. It is built
# again only when this script or the guests' kernel has changed.
set -eu
cd "$(dirname "$0")/.."
umask 022
guests=$PWD/.lab/guests

if [ "${1:-}" != isolated ]; then
    scripts/guest-packages.sh
    [ "$(id -u)" = 0 ] && [ -d "$guests" ] || { echo 'the boot test needs root on Debian' >&2; exit 1; }
    recipe=$(cat scripts/boot-image.sh "$guests/usr/bin/linux.uml" | sha256sum)
    [ ! -e .lab/boot.img ] || [ "$(cat .lab/boot.recipe 2>/dev/null)" != "$recipe" ] || exit 0
    echo 'Building .lab/boot.img. That takes a few minutes; the log is .lab/boot.log.'
    unshare --mount --pid --uts --ipc --fork --kill-child --mount-proc scripts/boot-image.sh isolated \
        >.lab/boot.log 2>&1 || { tail -n 20 .lab/boot.log >&2; exit 1; }
    echo "$recipe" >.lab/boot.recipe
    exit 0
fi

# The tree is in memory and in this mount namespace, so nothing of it is left behind.
root=$PWD/.lab/boot.root
mkdir -p "$root"
mount -t tmpfs -o mode=755 tmpfs "$root"
trap 'tail -n 20 "$root/debootstrap/debootstrap.log" 2>/dev/null || :' EXIT

# shellcheck disable=SC1091
release=$(. /etc/os-release && echo "$VERSION_CODENAME")
# shellcheck disable=SC2016
mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' \
    "Release: $release" 'Component: main' | head -n 1)
[ -n "$mirror" ] || { echo "apt's sources name no mirror of $release"; exit 1; }
packages=systemd-sysv,dbus,udev,kmod,iproute2,procps,nfs-common,openssh-server,sudo,cloud-init
packages=$packages,libpam-systemd,polkitd,cron # for a supervisor that has no root
packages=$packages,python3-cffi-backend # a virtual dependency, which debootstrap cannot resolve
PATH=$PATH:$guests/usr/bin DEBOOTSTRAP_DIR=$guests/usr/share/debootstrap \
    "$guests/usr/sbin/debootstrap" --foreign --variant=minbase --include=$packages \
    "$release" "$root" "$mirror"

# Before cloud-init is even unpacked: it must never look for a metadata service.
mkdir -p "$root/etc/cloud/cloud.cfg.d" "$root/var/lib/cloud/seed/nocloud"
cat >"$root/etc/cloud/cloud.cfg.d/99_lab.cfg" <<'END'
datasource_list: [ NoCloud ]
network: {config: disabled}
growpart: {mode: "off"}
resize_rootfs: false
locale: C.UTF-8
ssh_genkeytypes: [ed25519, ecdsa]
system_info: {default_user: {name: ubuntu}}
END

# The packages' own scripts run with no network.
unshare --net chroot "$root" /debootstrap/debootstrap --second-stage
unshare --net chroot "$root" sh -ec '
    systemctl mask apt-daily.timer apt-daily-upgrade.timer getty.target
    systemctl enable systemd-networkd
    rm /var/cache/apt/archives/*.deb /etc/ssh/ssh_host_*
    : >/etc/machine-id
    : >/etc/resolv.conf
    echo "/dev/root / ext4 rw 0 0" >/etc/fstab
'
mkdir -p "$root/usr/lib/modules"
cp -a "$guests"/usr/lib/uml/modules/* "$root/usr/lib/modules/"
umount -R "$root/proc" "$root/sys" 2>/dev/null || :

rm -f .lab/boot.img .lab/boot.img.new
mke2fs -q -t ext4 -d "$root" .lab/boot.img.new 1200M
mv .lab/boot.img.new .lab/boot.img
