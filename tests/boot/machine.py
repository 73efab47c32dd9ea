"""A guest that boots the disk from scripts/boot-image.sh, with systemd and cloud-init."""

import subprocess

from ruamel.yaml import YAML

from tests.support.guests import Guest
from tests.support.helpers import ROOT
from tests.support.lab import make_key

IMAGE = ROOT / ".lab/boot.img"
CLOUD_CONFIG = "/etc/cloud/cloud.cfg.d"
SEED = "/var/lib/cloud/seed/nocloud"
BOOT_PATIENCE_S = 400


class Machine(Guest):
    def __init__(self, folder):
        super().__init__(folder, "instance")
        self.disk = self.folder / "disk"
        subprocess.run(["cp", "--sparse=always", IMAGE, self.disk], check=True)
        self.key = make_key(self.folder / "key")
        self.host_key = make_key(self.folder / "host_key")  # the only one that `run` accepts
        self._write(f"{SEED}/meta-data", "instance-id: i-1\nlocal-hostname: instance\n")
        self._write(
            "/etc/systemd/network/lab.network",
            f"[Match]\nName=vec0\n[Network]\nAddress={self.address}/16\nLinkLocalAddressing=no\n",
        )

    def give(self, user_data):
        self._write(f"{SEED}/user-data", user_data)

    def boot(self):
        self.power_off()
        self._check_it_asks_no_metadata_service()
        self.start("mem=512M", "ubd0=disk", "root=/dev/ubda", "rw", "quiet")

    def wait_for_console(self, text):
        self.kernel.wait_for(lambda: text in self.kernel.log(), BOOT_PATIENCE_S)

    def wait_for_cloud_init(self):
        self.wait_for_console(" finished at ")

    def attempt(self, script):
        known = self.folder / "known_hosts"
        known.write_text(f"{self.address} {self.host_key.with_suffix('.pub').read_text()}")
        settings = [f"UserKnownHostsFile={known}", "GlobalKnownHostsFile=/dev/null"]
        settings += ["StrictHostKeyChecking=yes", "UpdateHostKeys=no", "IdentitiesOnly=yes"]
        options = ["-F", "/dev/null", "-i", self.key, *(f"-o{setting}" for setting in settings)]
        return self.ssh([*options, f"ubuntu@{self.address}"], script, check=False)

    @property
    def config(self):
        """It stands where a `Lab` does in `Project.on`. After a first `run`."""
        path = self.folder / "ssh_config"
        path.write_text(
            f"Host {self.name}\n  HostName {self.address}\n  User ubuntu\n"
            f"  IdentityFile {self.key}\n  UserKnownHostsFile {self.folder}/known_hosts\n"
        )
        return path

    def run(self, script):
        done = self.attempt(script)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.strip()

    def disk_is_clean(self):
        features = self._debugfs("features")
        assert "has_journal" in features
        return "needs_recovery" not in features

    def _check_it_asks_no_metadata_service(self):
        names = [line.split("/")[5] for line in self._debugfs(f"ls -p {CLOUD_CONFIG}").split()]
        last = max(name for name in names if name.endswith(".cfg"))  # the last file wins
        config = YAML(typ="safe").load(self._debugfs(f"cat {CLOUD_CONFIG}/{last}"))
        assert config["datasource_list"] == ["NoCloud"]

    def _write(self, path, text):
        (self.folder / "file").write_text(text)
        (self.folder / "file").chmod(0o644)
        self._debugfs(f"write file {path}", "-w")
        assert self._debugfs(f"cat {path}") == text  # debugfs exits 0 whatever happens

    def _debugfs(self, request, *options):
        command = ["debugfs", *options, "-R", request, self.disk]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True).stdout
