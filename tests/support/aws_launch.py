"""What the tests of `launch` on `aws` share: views of the stand-in, and `fab` in the background."""

import signal
import subprocess
import tempfile

from tests.support.helpers import FAB, wait_until

MASTER, WORKER = ({"clustertool:role": role} for role in ("master", "worker"))
SUPERVISOR = "clustertool.daemons.master"


def tags(resource):
    return {tag["Key"]: tag["Value"] for tag in resource.get("Tags") or ()}


def name_of(instance):
    rank = int(tags(instance)["clustertool:first-rank"]) + instance["AmiLaunchIndex"]
    return f"worker-{rank}" if rank else "master"


def nodes(cloud):
    """The live instances by node. No node may have two."""
    live = cloud.instances()
    found = {name_of(instance): instance for instance in live}
    assert len(found) == len(live), [name_of(instance) for instance in live]
    return found


def ids(cloud):
    return {name: instance["InstanceId"] for name, instance in nodes(cloud).items()}


def pool_of(instance):
    market = instance.get("InstanceLifecycle", "on-demand")
    return instance["InstanceType"], instance["Placement"]["AvailabilityZone"][-1], market


def is_change(call):
    reads = ("Describe", "Get", "List", "Simulate")
    return not call.name.startswith(reads) and not call.params.get("DryRun")


def changes(cloud, since=0):
    return [call for call in cloud.calls[since:] if is_change(call) and not call.error]


def said(done):
    return done.stdout + done.stderr


class Background:
    """`fab`, while the test goes on."""

    def __init__(self, *words):
        self._output = tempfile.NamedTemporaryFile("a+")  # noqa: SIM115
        self.process = subprocess.Popen(
            [FAB, *words],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=self._output,
            # A test run that was started in the background ignores SIGINT, as its children would.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )

    @property
    def text(self):
        with open(self._output.name) as file:
            return file.read()

    def expect(self, text):
        wait_until(lambda: text in self.text or self.process.poll() is not None)
        assert text in self.text, self.text

    def end(self, expect=0):
        assert self.process.wait() == expect, self.text
        assert "Traceback" not in self.text, self.text
        return self.text
