"""What `fab` makes of a supervisor's refusals, with codes and, from the first release, without."""

import json
import socket
from pathlib import Path

import msgspec
import pytest

from clustertool.errors import ClusterToolError
from clustertool.supervisor import protocol as r
from clustertool.supervisor.hosting import protocol as h
from clustertool.supervisor.hosting.locator import MasterLocator
from clustertool.supervisor.hosting.ssh_client import SshClient
from clustertool.supervisor.server import listen
from clustertool.supervisor.versions import NewerVersionError, OtherVersionError, negotiate

UNCODED = {"value": None, "error": "words that mean nothing to a program"}


def ask_with(reply, fingerprint=""):
    envelope = r.Envelope(r.PROTOCOL, r.GetNodes(), fingerprint=fingerprint)
    return negotiate(envelope, lambda _: msgspec.json.encode(reply))


@pytest.mark.parametrize("kind", [OtherVersionError, NewerVersionError])
def test_a_version_is_told_by_the_code_and_not_by_the_words(kind):
    with pytest.raises(kind):
        ask_with(r.Reply(error="reworded", code=kind.code))
    assert ask_with(r.refusal(ClusterToolError(str(kind()))), "ours").error == str(kind())


def test_a_refusal_without_a_code_is_of_the_fingerprint_if_there_was_one():
    assert ask_with(UNCODED).error == UNCODED["error"]
    with pytest.raises(OtherVersionError):
        ask_with(UNCODED, "ours")


def test_every_refusal_that_a_supervisor_sends_has_a_code(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # a socket's path must be short
    path = Path("socket")
    listen(path, r.Envelope[r.Request], lambda _: r.Reply(error="no"), None)

    def reply_to(protocol):
        with socket.socket(socket.AF_UNIX) as line:
            line.connect(str(path))
            line.sendall(msgspec.json.encode(r.Envelope(protocol, r.GetNodes())) + b"\n")
            return json.loads(line.makefile().readline())

    codes = [reply_to(r.PROTOCOL + step)["code"] for step in (-1, 0, 1)]
    assert codes == ["newer_version", "failed", "other_version"]


class Master(SshClient, MasterLocator):
    def __init__(self, refusal, is_at_work=False, is_successor=False):
        super().__init__(self, None, None)
        self._refusal, self._is_at_work = refusal, is_at_work
        self.is_successor = lambda: is_successor

    def find(self):
        raise NotImplementedError

    def _send(self, line):
        is_answered = self._is_at_work and json.loads(line)["request"]["type"] == "GetDeployment"
        return msgspec.json.encode({"value": {}} if is_answered else self._refusal)


@pytest.mark.parametrize(
    ("master", "kind"),
    [
        (Master(r.refusal(h.NotDeployedError())), h.NotDeployedError),
        (Master(h.handover_refusal("it waits")), h.HandoverError),
        (Master(r.refusal(ClusterToolError(str(h.NotDeployedError())))), ClusterToolError),
        (Master(UNCODED), h.NotDeployedError),
        (Master(UNCODED, is_successor=True), h.HandoverError),
        (Master(UNCODED, is_at_work=True, is_successor=True), ClusterToolError),
    ],
)
def test_a_master_that_is_not_at_work_is_told_from_one_that_refuses(master, kind):
    with pytest.raises(ClusterToolError) as raised:
        master.ask(r.Cancel("a sweep"))
    assert type(raised.value) is kind


def test_a_sweep_waits_for_a_new_master_and_is_not_stuck():
    status = Master(h.handover_refusal("it waits")).ask(r.GetProgress("a sweep"))
    assert (status.waiting_for, status.stuck) == (["a new master: it waits"], False)
