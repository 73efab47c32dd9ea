#!/bin/sh
# What the NFS and user-data tests need.
exec "$(dirname "$0")/unpack-packages.sh" guests \
    'user-mode-linux busybox-static nfs-ganesha nfs-ganesha-vfs nfs-common sudo cloud-init debootstrap'
