# Process 1 of an instance, up to the change of root. Its settings are in the environment.
# Only /usr and /etc come from this machine, under overlays; the rest of the disk starts empty.
set -eu
umask 022
hostname "$NAME"
cd "$FOLDER/root"

show() { mkdir -p "$2" && mount --bind -o ro "$1" "$2"; }
# What is written lands in the folder that is covered, so it can be read after power-off.
cover() {
    mkdir -p "../work/$2" "$2"
    mount -t overlay overlay -o "lowerdir=$1,upperdir=$2,workdir=../work/$2" "$2"
}

mkdir -p dev proc sys run home mnt opt srv root tmp var/{cache,lib,log/units,tmp} ../local
chmod 1777 tmp var/tmp
for name in bin sbin lib lib64; do ln -sfn "usr/$name" "$name"; done
ln -sfn ../run var/run
ln -sfn ../run/lock var/lock

mount -t tmpfs -o mode=755 tmpfs run
mkdir -p run/{sshd,lock,systemd/system} run/lab/{self,private/efs}
chmod 1777 run/lock
chmod 700 run/lab/private
mount --bind "$FOLDER/shared" run/lab/self
mount --bind "$EFS" run/lab/private/efs
show "$GUEST" run/lab/guest
show "$UNPACKED" run/lab/unpacked
[ -z "$INSTALLS" ] || { mkdir run/lab/installs && mount --bind "$INSTALLS" run/lab/installs; }

cover run/lab/unpacked/usr:/usr usr
cover /etc etc
mount --bind ../local usr/local
mkdir -p usr/local/{bin,sbin,lib}

# Under another name, so that the lab's own programs are not taken for someone's Python.
touch run/lab/interpreter run/lab/mount
mount --bind -o ro /usr/bin/python3 run/lab/interpreter
mount --bind -o ro "$(type -P mount)" run/lab/mount

mount -t tmpfs -o mode=755 tmpfs dev
cp -a /dev/{null,zero,full,random,urandom,tty} dev
mkdir dev/pts dev/shm
chmod 1777 dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts dev/pts
ln -s pts/ptmx dev/ptmx
ln -s /proc/self/fd dev/fd
ln -s fd/0 dev/stdin
ln -s fd/1 dev/stdout
ln -s fd/2 dev/stderr
mkfifo -m 600 dev/console

# The kernel is this machine's, so its settings are not the instance's to change.
mount -t sysfs -o ro sysfs sys
mount -t proc proc proc
for path in proc/sys proc/sysrq-trigger; do [ ! -e $path ] || mount --bind -o ro $path $path; done
# A bind mount has no NFS counters, so tests write them. They begin anew at each boot.
: >run/lab/self/mountstats
mount --bind -o ro run/lab/self/mountstats proc/1/mountstats
cat /proc/sys/kernel/random/uuid >run/lab/boot_id
mount --bind -o ro run/lab/boot_id proc/sys/kernel/random/boot_id

if [ -n "${TORCH_PYTHON:-}" ]; then
    [ "$TORCH_PREFIX" = /usr ] || show "$TORCH_PREFIX" ".$TORCH_PREFIX"
    show "$TORCH_PACKAGES" run/lab/private/packages
    packages=opt/pytorch/lib/$(basename "${TORCH_PACKAGES%/*}")/site-packages
    cover run/lab/private/packages "$packages"
    rm -rf "$packages"/*clustertool*
fi

# The new root must be a mount. Not earlier: an overlay's upper and work folders must share one.
mount --rbind . "$FOLDER/root"
cd "$FOLDER/root"
mkdir run/lab/old
pivot_root . run/lab/old
cd /
umount --lazy /run/lab/old
exec bash /run/lab/guest/boot.sh
