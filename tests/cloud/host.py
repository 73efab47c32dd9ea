"""The machine behind an instance. guest/init.sh builds it and boots it."""

import json
import os
import re
import subprocess
import sys
import sysconfig
import threading
from pathlib import Path

from moto.ec2.models.instance_types import INSTANCE_TYPES
from ruamel.yaml import YAML

from tests.cloud import UNPACKED
from tests.cloud.environment import credentials
from tests.support.helpers import wait_until
from tests.support.lab import Machine

TROUBLES = ("hang", "hold", "reclaimed", "broken-systemctl", "read-only")
GUEST = Path(__file__).with_name("guest")
PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
METADATA_PORT = 1338
_PER_BOOT = re.compile(r"/var/lib/cloud/scripts/per-boot/\w[\w.-]*")
_NO_ONE = "02:00:00:ff:ff:ff"


def unroutable_attempts(snmp):
    names, values = (line.split() for line in snmp.read_text().splitlines()[:2])
    return int(values[names.index("OutNoRoutes")])


def _installs():
    """The cache of guest/cached_pip.py."""
    folder = UNPACKED / "installs"
    folder.mkdir(exist_ok=True)
    os.chown(folder, 2000, 2000)
    return folder


class InstanceHost(Machine):
    def __init__(self, cloud, instance, trouble):
        super().__init__(cloud.folder / "disks" / instance.id)
        self.id = instance.id
        self.address, self.public_address = instance.private_address, instance.public_address
        self.user = instance.launch.image.user
        self._cloud, self._instance = cloud, instance
        self._disk = self.folder / "root"
        self._shared = self.folder / "shared"  # its /run/lab/self
        self._admitted = None
        self._variables = {
            "AWS_ENDPOINT_URL": cloud.endpoint,
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_EC2_METADATA_SERVICE_ENDPOINT": f"http://127.0.0.1:{METADATA_PORT}",
            **(credentials(self.id) if instance.launch.profile else {}),
        }
        self._disk.mkdir(parents=True)
        self._shared.mkdir()
        (self._shared / "environment").write_text(
            "".join(f"{name}={value}\n" for name, value in self._variables.items())
        )
        (self._shared / "id").write_text(self.id)
        kinds = INSTANCE_TYPES[instance.launch.type].get("GpuInfo", {}).get("Gpus", [])
        self.set_gpus(sum(kind["Count"] for kind in kinds))
        (self._shared / "authorized_keys").write_text(instance.launch.public_key.strip() + "\n")
        if trouble in TROUBLES:
            (self._shared / ("hold" if trouble == "reclaimed" else trouble)).touch()
        self._write_files(instance.launch.user_data.decode())

    def _write_files(self, user_data):
        if not user_data:
            return
        assert user_data.startswith("#cloud-config\n"), "only #cloud-config is emulated"
        config = YAML(typ="safe").load(user_data)
        assert set(config) == {"write_files"}, "only write_files is emulated"
        for file in config["write_files"]:
            # This is written from outside the host, so the path must not lead anywhere else.
            assert _PER_BOOT.fullmatch(file["path"]), "only per-boot scripts are emulated"
            assert set(file) <= {"path", "permissions", "content", "owner"}, set(file)
            path = self._disk / file["path"][1:]
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(file["content"])
            path.chmod(int(file.get("permissions", "0644"), 8))

    def boot(self):
        image = self._instance.launch.image
        for name in ("entered", "booted", "snmp"):
            (self._shared / name).unlink(missing_ok=True)
        settings = {
            "NAME": "ip-" + self.address.replace(".", "-"),
            "ADDRESS": self.address,
            "PUBLIC": self.public_address or "",
            "FOLDER": self.folder,
            "EFS": self._cloud.folder / "efs",
            "GUEST": GUEST,
            "UNPACKED": UNPACKED,
            "INSTALLS": _installs() if self._cloud.caches_pip else "",
            "SYSTEM": image.system,
            "LOGIN": self.user,
            "PATH": PATH,
            "METADATA_PORT": METADATA_PORT,
        }
        if image.alias == "pytorch":
            settings["TORCH_PYTHON"] = Path(sys.executable).resolve()
            settings["TORCH_PREFIX"] = Path(sys.base_prefix).resolve()
            settings["TORCH_PACKAGES"] = sysconfig.get_path("purelib")
        self._start([GUEST / "init.sh"], settings)
        self.apply_rules()
        threading.Thread(target=self._watch, args=(self._process,), daemon=True).start()

    def _watch(self, process):
        process.wait()
        with self._cloud.lock:
            if self._process is process:
                if not (self._shared / "snmp").exists():
                    self._cloud.problems.append(f"the host of {self.id} died:\n{self.console}")
                self._instance.powered_itself_off()

    def apply_rules(self):
        """A closed port drops packets: they go to a MAC address that no one has."""
        if not (self._process and self.public_address and self._cloud.my_address):
            return
        admitted = self._instance.region.admits(self._instance.groups, 22, self._cloud.my_address)
        if admitted != self._admitted:
            self._neighbour("replace", "lladdr", self._mac if admitted else _NO_ONE)
            self._admitted = admitted

    def _neighbour(self, verb, *words):
        command = ["ip", "neighbour", verb, self.public_address, "dev", "br0", *words]
        subprocess.run(command, check=verb != "delete", capture_output=True)

    def power_off(self):
        with self._cloud.lock:
            if not self._process:
                return
            for snmp in (Path(f"/proc/{self._init}/net/snmp"), self._shared / "snmp"):
                try:
                    if unroutable_attempts(snmp):
                        self._cloud.problems.append(
                            f"{self.id} tried an address it has no route to"
                        )
                except OSError:
                    continue
                break
            super().power_off()
            if self._admitted is not None:
                self._neighbour("delete")
                self._admitted = None

    def set_gpus(self, count):
        """How many its driver finds, if the image has one."""
        (self._shared / "gpus").write_text(str(count))

    def reboot(self):
        with self._cloud.lock:
            assert self.is_on, f"{self.id} is off"
            self.power_off()
            self.boot()
        self.wait_for_boot()

    def give_notice(self, end):
        notice = {"action": "terminate", "time": f"{end:%Y-%m-%dT%H:%M:%SZ}"}
        (self._shared / "notice.new").write_text(json.dumps(notice))
        (self._shared / "notice.new").rename(self._shared / "notice")

    def move_on_efs(self, read_mib=0, written_mib=0):
        """Its NFS counters grow, as by requests of 1 MiB."""
        path = self._shared / "mountstats"
        before = re.findall(r"(?:READ|WRITE): +(\d+)", path.read_text()) or (0, 0)
        reads, writes = int(before[0]) + read_mib, int(before[1]) + written_mib
        source, point = (self.root / "etc/fstab").read_text().splitlines()[-1].split()[:2]
        with path.open("r+") as file:  # in one write, over a text that was no longer
            file.write(
                f"device {source} mounted on {point} with fstype nfs4 statvers=1.1\n"
                "\tage:\t60\n\tper-op statistics\n"
                f"\t        READ: {reads} {reads} 0 0 {reads << 20} 0 0 0 0\n"
                f"\t       WRITE: {writes} {writes} 0 {writes << 20} 0 0 0 0 0\n"
            )

    def release(self):
        """Let a boot that hangs or is held go on."""
        for name in ("hang", "hold"):
            (self._shared / name).unlink(missing_ok=True)

    def wait_for_boot(self):
        """Until the user data has run, or the host is off."""
        wait_until(lambda: (self._shared / "booted").exists() or not self.is_on)
        return self

    @property
    def is_on(self):
        return self._process is not None

    def _entered(self):
        """Whether it is on. Until it has changed its root, its files are still this machine's."""
        wait_until(lambda: (self._shared / "entered").exists() or not self.is_on)
        return self.is_on

    @property
    def root(self):
        """Its files: with its mounts while it is on, and what it wrote once it is off."""
        return Path(f"/proc/{self._init}/root") if self._entered() else self._disk

    @property
    def home(self):
        return self.root / "home" / self.user

    def run(self, command, user=None):
        assert self._entered(), f"{self.id} is off"
        user = user or self.user
        uid, home = (0, "/root") if user == "root" else (2000, f"/home/{user}")
        return self._enter(command, uid, {"HOME": home, "PATH": PATH, **self._variables})

    def processes(self):
        return super().processes() if self._entered() else {}

    @property
    def console(self):
        return (self.folder / "log").read_text(errors="replace")

    def _recorded(self, name):
        path = self._shared / name
        return path.read_text().splitlines() if path.exists() else []

    @property
    def mount_options(self):
        """Of each attempt at an NFS mount."""
        return self._recorded("mounts")

    @property
    def package_calls(self):
        return self._recorded("packages")

    def logins(self):
        return (self._disk / "var/log/auth.log").read_text().count("Accepted ")

    def report(self):
        logs = {self.folder / "log": "console"}
        for pattern in ("home/*/.clustertool/supervisor/supervisor.log", "var/log/units/*"):
            logs |= {path: os.path.relpath(path, self._disk) for path in self._disk.glob(pattern)}
        for unit in self._disk.glob("etc/systemd/system/*.service"):
            text = unit.read_text() if unit.is_file() else ""
            logs |= {self._disk / name: name for name in re.findall(r"=append:/(.+)", text)}
        return "".join(
            f"--- {self.id} {name}\n{path.read_text(errors='replace')[-4000:]}\n"
            for path, name in logs.items()
            if path.is_file()
        )
