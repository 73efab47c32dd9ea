# Serve ./export as / over NFS 4.1.
set -eu
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /var/lib
mkdir -p /run/ganesha /var/lib/nfs/ganesha
cat >ganesha.conf <<END
NFS_CORE_PARAM {
    Protocols = 4; Bind_addr = $ADDRESS;
    Enable_NLM = false; Enable_RQUOTA = false; Enable_UDP = false;
}
NFSv4 { Graceless = true; Minor_Versions = 1; Only_Numeric_Owners = true; }
NFS_KRB5 { Active_krb5 = false; }
EXPORT {
    Export_Id = 1; Path = "$PWD/export"; Pseudo = /; Access_Type = RW; Squash = No_Root_Squash;
    SecType = sys; PrivilegedPort = ${LOW_PORTS_ONLY,,}; FSAL { Name = VFS; }
}
END
ganesha.nfsd -F -f "$PWD/ganesha.conf" -L STDOUT -p /run/ganesha/pid
