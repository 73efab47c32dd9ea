# Process 1 of a lab host. Its arguments are options for sshd; the rest is in the environment.
set -eu
hostname "$NAME"
mkdir -p "$FOLDER/etc" "$FOLDER/etc.work"
rm -f "$FOLDER"/etc/{passwd,group,shadow}
mount -t overlay overlay -o "lowerdir=/etc,upperdir=$FOLDER/etc,workdir=$FOLDER/etc.work" /etc
mount -t tmpfs -o mode=755 tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir -p /run/sshd /run/lab/{folder,sshd,homes,unpacked}
mount --bind "$FOLDER" /run/lab/folder
mount --bind "$SSHD_ROOT" /run/lab/sshd
[ ! -d "$UNPACKED" ] || mount --bind "$UNPACKED" /run/lab/unpacked
mount --bind "$HOMES" /run/lab/homes
mount --bind "$SHARED" /srv

# The host has its own /tmp, /root and /home, but its users can still run the tests' Python.
IFS=$'\n'
for path in $SHOWN; do mkdir -p "/run/lab/shown$path" && mount --bind "$path" "/run/lab/shown$path"; done
for path in $HIDDEN; do mount -t tmpfs -o mode=1777 tmpfs "$path"; done
mount --bind /run/lab/homes /home
mount --bind /run/lab/folder/bin /usr/local/bin
for path in $SHOWN; do mkdir -p "$path" && mount --bind "/run/lab/shown$path" "$path"; done
unset IFS
cd /

hash=$(openssl passwd -6 "$PASSWORD")
: >/etc/passwd >/etc/group >/etc/shadow
for account in root:0:bash ubuntu:2000:bash other:2001:bash tcsh:2002:tcsh fish:2003:fish sshd:74:false; do
    IFS=: read -r user uid shell <<<"$account"
    echo "$user:x:$uid:$uid::/home/$user:$(type -P "$shell")" >>/etc/passwd
    echo "$user:x:$uid:" >>/etc/group
    echo "$user:$hash:19000:0:99999:7:::" >>/etc/shadow
done

until ip link show eth0 >/dev/null 2>&1; do sleep 0.01; done
ip link set lo up
ip address add "$ADDRESS/16" dev eth0
ip link set eth0 up

for script in /run/lab/folder/at_boot/*; do [ ! -e "$script" ] || bash "$script"; done

# From OpenSSH 9.8, sshd is several programs.
for part in Session Auth; do
    for program in /run/lab/sshd/usr/{lib/openssh,libexec}/sshd-${part,}; do
        [ ! -e "$program" ] || set -- "$@" -o "Sshd${part}Path=$program"
    done
done
sshd=/run/lab/sshd/usr/sbin/sshd
if [ ! -e $sshd ]; then # conda's build, which confines itself to /var/empty
    sshd=/run/lab/sshd/usr/bin/sshd
    mount -t tmpfs -o mode=755 tmpfs /var
    mkdir /var/empty /var/tmp
fi
install -d -m 1777 /run/lab/folder/var_tmp # its own, and kept through a reboot
mount --bind /run/lab/folder/var_tmp /var/tmp
env -i $sshd -De -f /dev/null -h /run/lab/folder/host_key "$@" \
    -o UsePAM=no -o PasswordAuthentication=no -o KbdInteractiveAuthentication=no -o PidFile=none &
while :; do
    sleep 3600 &
    wait || :
done
