"""Debian's Slurm on three lab hosts that share a home: node1 to log in to, and two that compute."""

import os
import shutil

import pytest

from tests.support.helpers import ROOT, wait_until

PACKAGES = ROOT / ".lab/slurm"

_CONFIG = """\
ClusterName=lab
SlurmctldHost={login.name}({login.address})
SlurmUser=root
StateSaveLocation=/run/lab/folder/slurm/state
SlurmdSpoolDir=/run/slurm/spool
SlurmctldPidFile=/run/slurm/slurmctld.pid
SlurmdPidFile=/run/slurm/slurmd.pid
SlurmctldLogFile=/run/lab/folder/slurmctld.log
SlurmdLogFile=/run/lab/folder/slurmd.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
JobAcctGatherType=jobacct_gather/linux
JobAcctGatherFrequency=1
JobAcctGatherParams=OverMemoryKill
DefMemPerCPU=1000
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
PreemptType=preempt/partition_prio
{sharing}
ReturnToService=2
GresTypes=gpu
{nodes}
PartitionName=main Nodes=ALL Default=YES MaxTime=60 PriorityTier=1
PartitionName=urgent Nodes=ALL PriorityTier=2
"""
_BY_CPU = "SelectType=select/cons_tres\nSelectTypeParameters=CR_CPU_Memory\nPreemptMode=REQUEUE"
# With this plugin, a job that is suspended gets the `PreemptTime` of one that must go.
SUSPENDING = "SelectType=select/linear\nPreemptMode=SUSPEND,GANG"
_NODE = "NodeName={0.name} NodeAddr={0.address} CPUs=4 RealMemory=8000 Gres=gpu:2"
# Slurm only looks whether a GPU's device exists.
_GPUS = "Name=gpu File=/dev/full\nName=gpu File=/dev/zero\n"
_INSTALL = """
set -e
mount --bind /usr/local/bin /mnt
mount -t overlay overlay -o ro,lowerdir=/run/lab/folder/slurm/usr:/usr /usr
mount --move /mnt /usr/local/bin
mkdir -p /etc/slurm /run/munge /run/slurm/spool /run/lab/folder/slurm/state
cp /srv/slurm/*.conf /etc/slurm
cp /srv/slurm/hosts /etc/hosts
install -m 600 /srv/slurm/key /run/munge/key
/usr/sbin/munged --force --key-file /run/munge/key --log-file /run/munge/log \
    --seed-file /run/munge/seed
"""


class Slurm:
    def __init__(self, lab, sharing=_BY_CPU):
        if not (PACKAGES / "packages").exists():
            pytest.skip("this needs the Slurm that `make labs` unpacks on Debian")
        (self.login,) = lab.start(1)
        self.computers = lab.start(2, home=self.login)
        self.lab = lab
        site = lab.shared / "slurm"
        site.mkdir()
        nodes = "\n".join(map(_NODE.format, self.computers))
        config = _CONFIG.format(login=self.login, nodes=nodes, sharing=sharing)
        (site / "slurm.conf").write_text(config)
        (site / "gres.conf").write_text(_GPUS)
        (site / "key").write_bytes(os.urandom(128))
        for host in lab.hosts:
            self._install(host)
        self.login.at_boot("30-slurmctld", "/usr/sbin/slurmctld")
        wait_until(lambda: "is UP" in self.run("scontrol ping; true"))
        for host in self.computers:
            host.at_boot("30-slurmd", "/usr/sbin/slurmd")
        wait_until(lambda: self.run("sinfo -h -N -p main -o %t").split() == ["idle"] * 2)

    def add_login(self):
        """A second login node. `lab.point` makes a name lead to it."""
        twin = self.lab.start_twin(self.login)
        self._install(twin)
        return twin

    def _install(self, host):
        names = "".join(f"{one.address} {one.name}\n" for one in self.lab.hosts)
        (self.lab.shared / "slurm/hosts").write_text(f"127.0.0.1 localhost\n{names}")
        usr = host.folder / "slurm/usr"
        shutil.copytree(PACKAGES / "usr", usr, symlinks=True, ignore=lambda *_: ["share"])
        for daemon in (usr / "sbin").glob("*-wlm"):  # Debian links these when it installs
            daemon.with_name(daemon.name.removesuffix("-wlm")).symlink_to(daemon.name)
        host.at_boot("20-slurm", _INSTALL)

    def start_controller(self):
        self.login.run("/usr/sbin/slurmctld", "root")
        wait_until(lambda: "is UP" in self.run("scontrol ping; true"))

    def stop_controller(self):
        self.administer("shutdown slurmctld")
        wait_until(lambda: not self.login.runs("/usr/sbin/slurmctld"))

    def run(self, command, user="ubuntu"):
        return self.login.run(command, user).strip()

    def administer(self, words):
        self.run(f"scontrol {words}", "root")

    def jobs(self, states="PENDING,RUNNING,SUSPENDED,COMPLETING"):
        """Names, by id."""
        listing = self.run(f"squeue -h -t {states} -o '%i %j'")
        return dict(line.split(" ", 1) for line in listing.splitlines())

    def cluster(self, project, slurm=None, **keys):
        slurm = {"poll": "1s", **(slurm or {})}
        return project.on(self.lab, [self.login.name], provider="slurm", slurm=slurm, **keys)
