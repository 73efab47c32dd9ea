"""The check's own cluster: its name, its project folder, and its removal."""

from __future__ import annotations

import contextlib
import json
import re
import secrets
import shlex
import shutil
from collections.abc import Iterator
from datetime import datetime, timedelta, timezone
from typing import Any

from clustertool.config.cluster_file import read_cluster
from clustertool.errors import ClusterToolError
from clustertool.providers.aws.check.library import CheckedCluster, OpenCluster
from clustertool.providers.aws.cloud import Aws
from clustertool.store.cluster_state import StateFolder
from clustertool.util.files import lock_file, make_private_folder, write_atomically
from clustertool.util.home import state_home
from clustertool.util.waiting import rounds

BUDGET_USD = 1
LIMITS = {
    "budget_usd": BUDGET_USD,
    "idle_shutdown": "10m",
    "max_lifetime": "1h",
    "orphan_after": "15m",
}
OVER_AFTER = timedelta(hours=3)  # by then, no check on any machine still uses its cluster
REMOVAL_TRIES = 3
UNLISTED_S = 30

_STAMP = "%Y%m%d-%H%M"
_NAME = re.compile(r"check-aws-(\d{8}-\d{4})-[0-9a-f]{8}")


def new_name() -> str:
    return f"check-aws-{datetime.now(timezone.utc):{_STAMP}}-{secrets.token_hex(4)}"


def is_over(name: str, now: datetime) -> bool:
    """Whether this names the cluster of a check that must have ended."""
    with contextlib.suppress(ValueError):
        if match := _NAME.fullmatch(name):
            began = datetime.strptime(match[1], _STAMP).replace(tzinfo=timezone.utc)
            return now - began > OVER_AFTER
    return False


def names_here() -> list[str]:
    return sorted(p.name for p in state_home().glob("checks/*") if _NAME.fullmatch(p.name))


def names_abandoned(cloud: Aws, owner: str) -> list[str]:
    """In AWS, of checks that this machine may never have known."""
    ours = (one.identity.name for one in cloud.find_clusters() if one.identity.owner == owner)
    return [name for name in ours if is_over(name, datetime.now(timezone.utc))]


class ScratchCluster:
    def __init__(self, name: str, open_cluster: OpenCluster) -> None:
        self.name, self._open_cluster = name, open_cluster
        self.folder = state_home() / "checks" / name
        self.file = self.folder / "cluster.yaml"
        self.results = self.folder / "results"
        self._sign = self.folder / "launched"

    @contextlib.contextmanager
    def claimed(self) -> Iterator[bool]:
        """False if a check that still runs has it. Its files go unless AWS may hold something."""
        make_private_folder(self.folder.parent)
        path = self.folder.with_suffix(".lock")
        with path.open("a") as lock:
            if not lock_file(lock.fileno(), 0):
                yield False
                return
            try:
                yield True
            finally:
                if not self.may_exist:
                    for folder in (StateFolder.of(self.name).path, self.folder):
                        shutil.rmtree(folder, ignore_errors=True)
                    path.unlink(missing_ok=True)

    def write(self, keys: dict[str, Any]) -> None:
        make_private_folder(self.folder / "code")
        (self.folder / "code/train.sh").write_text('echo "loss=$1" | tee out.txt\n')
        own = {"name": self.name, "provider": "aws", "workdir": "code"}
        write_atomically(self.file, json.dumps(keys | own, indent=2).encode())

    def open(self) -> contextlib.AbstractContextManager[CheckedCluster]:
        return self._open_cluster(read_cluster(self.file))

    @property
    def may_exist(self) -> bool:
        return self._sign.exists()

    def expect_in_aws(self) -> None:
        """On disk before anything is created, for the check that follows a `kill -9`."""
        write_atomically(self._sign, b"")

    def remove(self) -> str:
        """Returns what is left and how to remove it, or nothing. It raises no error."""
        left = ""
        for _ in range(REMOVAL_TRIES):
            try:
                left = self._try_to_remove() if self.may_exist else ""
            except Exception as error:
                left = str(error) or type(error).__name__
            if not left:
                return ""
        flags = f"--cluster {shlex.quote(str(self.file))} --delete-storage --forget master"
        return (
            f"`{self.name}` is not all removed:\n{left}\nIts instances end by themselves within "
            f"{LIMITS['max_lifetime']}. The next check tries again; or run: fab shutdown {flags}"
        )

    def _try_to_remove(self) -> str:
        with self.open() as cluster:
            report = cluster.shutdown(delete_storage=True, forget="master", output=self.results)
        if not report.ok:
            return "\n".join(f"{name}: {cause}" for name, cause in report.leftovers.items())
        options = read_cluster(self.file).cloud
        assert options
        cloud = Aws(options.region, options.profile)
        if all(cloud.find_clusters(self.name) for _ in rounds(UNLISTED_S)):
            raise ClusterToolError("AWS still lists it.")
        self._sign.unlink()
        return ""
