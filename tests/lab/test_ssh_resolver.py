"""Sharing one `ssh -G` between hosts must give what OpenSSH says of each."""

import os
import shutil
import subprocess

import pytest

from clustertool.errors import LoginError
from clustertool.model.ssh_target import Target
from clustertool.ssh.resolver import Resolver
from clustertool.ssh.settings import parse_settings

HOSTS = [*(f"gpu{n}" for n in range(1, 13)), "a", "b", "c", "GPU7", "10.0.0.1", "10.0.0.2", "10.7"]
CONFIGS = {
    "one for all": "User me\nUserKnownHostsFile /keys/%h",
    "renamed": "Host gpu*\n HostName %h.lab.test\n ProxyJump a",
    "an odd one out": "Host gpu* !gpu9\n Port 2200\nhost=gpu1?\n User two",
    "quoted": 'Host "gpu5" gpu"6"\n Port 2200',
    "quoted in part": 'Host g"pu"5\n Port 2200',
    "a quoted keyword": 'Ho"st" gpu5\n Port 2200',
    "included": "Host gpu*\n Include {folder}/more",
    "matched": "Match host gpu8\n Port 2200",
    "by a command": 'Match exec "test %h = gpu4"\n Port 2200',
    "hashed": "ControlPath /sockets/%C",
    "a constant that is a host's name": "User gpu1\nIdentityFile /keys/gpu2",
}


@pytest.mark.parametrize("text", CONFIGS.values(), ids=CONFIGS)
@pytest.mark.parametrize("hosts", [HOSTS, HOSTS[::-1]], ids=["forwards", "backwards"])
def test_each_host_gets_what_openssh_says_of_it(tmp_path, text, hosts):
    (tmp_path / "more").write_text("Host gpu11\n Port 2211\n")
    (tmp_path / "config").write_text(text.replace("{folder}", str(tmp_path)) + "\n")
    resolver = Resolver()
    for host in [host for host in hosts if host != "a" or "ProxyJump" not in text]:
        target = Target(host, config=str(tmp_path / "config"))
        listing = subprocess.check_output(["ssh", "-G", *target.arguments(), host], text=True)
        assert resolver.settings(target) == parse_settings(target, listing)


def test_hosts_that_are_alike_cost_two_questions(tmp_path, monkeypatch):
    (tmp_path / "ssh").write_text(
        f'#!/bin/sh\necho >>{tmp_path}/calls\nexec {shutil.which("ssh")} "$@"\n'
    )
    (tmp_path / "ssh").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    (tmp_path / "config").write_text(CONFIGS["renamed"])
    resolver = Resolver()
    found = [resolver.settings(Target(f"gpu{n}", config=f"{tmp_path}/config")) for n in range(50)]
    assert [one.hostname for one in found] == [f"gpu{n}.lab.test" for n in range(50)]
    assert (tmp_path / "calls").read_text() == "\n\n"


def test_a_bad_configuration_is_refused_for_every_host_in_sshs_words(tmp_path):
    (tmp_path / "config").write_text("Colour blue\n")
    resolver = Resolver()
    for host in ("a", "b", "c"):
        with pytest.raises(LoginError, match=r"configuration: \S+ line 1: Bad configuration"):
            resolver.settings(Target(host, config=f"{tmp_path}/config"))
