# Boot a guest on a root in memory: this machine's /usr, read-only, and a copy of its /etc.
set -eu
here=$(dirname "$0")
mkdir -p root
mount -t tmpfs -o mode=755 tmpfs root
mkdir -p root/{dev,home,lab/sshd,mnt,proc,run,sys,tmp,usr,var}
for name in bin lib lib64 sbin; do ln -s usr/$name root/$name; done
mount --bind /usr root/usr
mount --bind -o ro "$SSHD_ROOT/usr" root/lab/sshd
cp host_key "$here/init.sh" root/lab
cp "$KEY" root/lab/authorized_keys

cp -a /etc root/etc
cp -a "$PACKAGES/etc/pam.d/sudo" root/etc/pam.d
(
    cd root/etc
    rm -f passwd group shadow fstab hosts sudoers
    for account in root:0 ubuntu:2000 other:2001 sshd:74; do
        IFS=: read -r user uid <<<"$account"
        echo "$user:x:$uid:$uid::/home/$user:/bin/bash" >>passwd
        echo "$user:x:$uid:" >>group
        echo "$user:*:19000:0:99999:7:::" >>shadow
    done
    grep ^Defaults "$PACKAGES/etc/sudoers" >sudoers
    echo 'root, ubuntu ALL=(ALL:ALL) NOPASSWD:ALL' >>sudoers
    printf '127.0.0.1 localhost\n%s %s\n' "$ADDRESS" "$NAME" >hosts
)

# The kernel's command line is short and cannot quote, so the root is given a simple path.
mount --rbind root /run
exec bash "$here/kernel.sh" "$@" mem=384M quiet root=/dev/root rootfstype=hostfs rootflags=/run rw \
    NAME="$NAME" ADDRESS="$ADDRESS" init=/bin/bash -- /lab/init.sh
