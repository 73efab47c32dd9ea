# Process 1 of a guest that node.sh boots.
set -eu
export PATH=/usr/sbin:/usr/bin
mount -t proc proc /proc
mount -t sysfs sysfs /sys
mountpoint -q /dev || mount -t devtmpfs devtmpfs /dev
mkdir -p /dev/pts /dev/shm
mount -t devpts devpts /dev/pts
ln -s /proc/self/fd /dev/fd
ln -s fd/0 /dev/stdin
ln -s fd/1 /dev/stdout
ln -s fd/2 /dev/stderr
# On the root, every new file would belong to root.
for path in /home /mnt /run /var; do mount -t tmpfs -o mode=755 tmpfs $path; done
for path in /tmp /dev/shm; do mount -t tmpfs tmpfs $path; done
mkdir /run/sshd
hostname "$NAME"

for user in root ubuntu other; do
    install -d -o $user -g $user /home/$user /home/$user/.ssh
    install -o $user -m 600 /lab/authorized_keys /home/$user/.ssh
done

modules=$(echo /usr/lib/uml/modules/*)
for module in $(grep '/nfsv4.ko:' "$modules/modules.dep" | tr -d : | tr ' ' '\n' | tac); do
    busybox insmod "$modules/$module"
done

ip link set lo up
ip address add "$ADDRESS/16" dev vec0
ip link set vec0 up

# From OpenSSH 9.8, sshd is several programs.
set --
for part in Session Auth; do
    program=/lab/sshd/lib/openssh/sshd-${part,}
    [ ! -e "$program" ] || set -- "$@" -o "Sshd${part}Path=$program"
done
env -i /lab/sshd/sbin/sshd -De -f /dev/null -h /lab/host_key "$@" \
    -o UsePAM=no -o PasswordAuthentication=no -o KbdInteractiveAuthentication=no -o PidFile=none &
while :; do
    sleep 3600 &
    wait || :
done
