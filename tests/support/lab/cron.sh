# Debian's cron on a lab host, run by root at each boot. The crontabs outlive a reboot.
set -e
folder=/run/lab/folder
mkdir -p $folder/spool/cron/crontabs /etc/cron.d /etc/pam.d
echo 'crontab:x:102:' >>/etc/group
chgrp crontab $folder/spool/cron/crontabs
chmod 1730 $folder/spool/cron/crontabs
mount --bind $folder/spool /var/spool
# The jobs of the machine that runs the tests are none of this host's.
mount -t tmpfs -o mode=755 tmpfs /etc/cron.d
: >/etc/crontab
printf '%s required pam_permit.so\n' auth account session >/etc/pam.d/cron
# On a file system of our own, since the tests' may ignore setgid.
install -g crontab -m 2755 /run/lab/unpacked/usr/bin/crontab /run/lab/crontab
ln -sf /run/lab/crontab /usr/local/bin/crontab
/run/lab/unpacked/usr/sbin/cron >/dev/null 2>&1
