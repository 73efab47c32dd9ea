"""A stand-in for AWS, harsher than moto, in which each instance is a real host with sshd.

`Cloud`, in account.py, is what tests hold. server.py takes each call through faults, permissions
and handlers, and leaves the rest to moto. host.py and guest/ make the instances.
"""

from pathlib import Path

from tests.support import lab
from tests.support.helpers import ROOT

UNPACKED = ROOT / ".lab"


def why_unavailable():
    if reason := lab.why_unavailable():
        return reason
    needed = [UNPACKED / name for name in ("usr/sbin/sshd", "usr/bin/sudo", "wheelhouse/filled")]
    missing = [str(path) for path in (*needed, Path("/usr/bin/python3")) if not path.exists()]
    return missing and f"the EC2 stand-in needs {', '.join(missing)}; `make labs` gets them"
