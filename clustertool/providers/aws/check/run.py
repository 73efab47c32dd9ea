"""`check-aws`: what it will cost, and the run with its clean-up."""

from __future__ import annotations

import contextlib
import functools
import getpass
import os
import platform
import re
import socket
import time
from collections.abc import Callable
from datetime import datetime, timezone
from importlib.metadata import version
from pathlib import Path
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from clustertool.config.aws import read_image, read_region, read_type
from clustertool.config.cloud import CloudOptions
from clustertool.config.cluster_file import find_cluster
from clustertool.config.item import Item
from clustertool.errors import ClusterToolError, InputError
from clustertool.providers.aws.check.findings import (
    FAILED,
    HELD,
    NOT_REACHED,
    Finding,
    Report,
    markdown,
)
from clustertool.providers.aws.check.library import OpenCluster
from clustertool.providers.aws.check.probes import ASSUMPTIONS, Assumption, Probes, Undecided
from clustertool.providers.aws.check.redaction import redacted
from clustertool.providers.aws.check.scratch_cluster import (
    BUDGET_USD,
    LIMITS,
    ScratchCluster,
    names_abandoned,
    names_here,
    new_name,
)
from clustertool.providers.aws.cloud import Aws
from clustertool.providers.cloud.base import Caller
from clustertool.util.interrupts import Interrupts

INSTANCE_TYPE = "m7i-flex.large"  # two fit a new account's quota, and its free plan
IMAGE = "ubuntu"
_BORROWED = ("subnets", "ssh_from", "bastion", "tags")
_SECRETS = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_PROFILE")


class Quote(Struct, frozen=True):
    account: str
    region: str
    instance_type: str
    usd_per_hour: float | None
    budget_usd: float


class AccountCheck:
    def __init__(
        self,
        open_cluster: OpenCluster,
        region: str | None,
        profile: str | None,
        instance_type: str | None,
        image: str | None,
        cluster: str | os.PathLike[str] | None,
    ) -> None:
        self._scratch = functools.partial(ScratchCluster, open_cluster=open_cluster)
        config = None if cluster is None else find_cluster(cluster)
        options = config.cloud if config else CloudOptions()
        if not options:
            raise InputError(f"{cluster} is not a cluster on `aws`. Leave out --cluster.")
        self._profile = profile or options.profile
        region = read_region(_flag("region", region or "")) or next(
            iter(options.named_regions), None
        )
        self._type = read_type(_flag("instance-type", instance_type or "")) or INSTANCE_TYPE
        self._image = read_image(_flag("image", image or "")) or IMAGE
        self._cloud = Aws(region, self._profile)
        if not self._cloud.region:
            raise InputError("No region is set. Add: --region us-west-2")
        own: dict[str, Any] = {
            "region": self._cloud.region,
            "profile": self._profile,
            "image": self._image,
        }
        own |= {"zones": options.zones_in(self._cloud.region)}
        aws = {key: getattr(options, key) for key in _BORROWED} | own
        self._keys: dict[str, Any] = {
            "aws": {key: value for key, value in aws.items() if value},
            "master": {"instance_types": self._type},
            "workers": {"instance_types": self._type, "count": 1},
            "limits": LIMITS,
            **({"ssh": {"config": config.ssh.config}} if config and config.ssh.config else {}),
        }
        self.name = new_name()
        self.leftovers: list[str] = []  # after `run`: what may still bill, and how to remove it

    @functools.cached_property
    def _caller(self) -> Caller:
        return self._cloud.caller()

    def quote(self) -> Quote:
        """It changes nothing. What would stop a launch is left for `run` to report."""
        account, rate, scratch = self._caller.account, None, self._scratch(new_name())
        with scratch.claimed():
            scratch.write(self._keys)
            with scratch.open() as cluster, contextlib.suppress(ClusterToolError):
                rate = cluster.plan_launch().usd_per_hour
        return Quote(account, self._cloud.region, self._type, rate, BUDGET_USD)

    def run(
        self, output: str | os.PathLike[str], on_progress: Callable[[str], None] | None = None
    ) -> Report:
        """Writes the report to `output`, again after each step. `on_progress` gets whole errors.

        In the main thread, a signal ends the steps but not the clean-up, and the report names it.
        """
        self._output, self._on_progress = Path(output).expanduser(), on_progress
        self._report = Report(
            setting=self._setting(), findings=[Finding(one.name, one.text) for one in ASSUMPTIONS]
        )
        self._private, self.leftovers = self._private_names(), []
        try:
            self._output.write_text(markdown(self._report), "utf-8")
        except OSError as error:
            raise InputError(f"Cannot write {output}: {error.strerror}. Change --output.") from None
        interrupts, scratch = Interrupts(), self._scratch(self.name)
        with interrupts.held_back(), scratch.claimed():
            try:
                self._remove_earlier_ones()
                with contextlib.suppress(KeyboardInterrupt), interrupts.allowed():
                    self._try_all(scratch, interrupts)
            finally:
                self._remove(scratch)
                signal = interrupts.first.name if interrupts.first else ""
                self._record(interrupted=signal, cleaned_up=not self.leftovers)
        return self._report

    def _remove_earlier_ones(self) -> None:
        abandoned = []
        with contextlib.suppress(ClusterToolError):  # `doctor` will say what is wrong
            abandoned = names_abandoned(self._cloud, self._caller.owner)
        for name in sorted({*names_here(), *abandoned} - {self.name}):
            scratch = self._scratch(name)
            with scratch.claimed() as is_free:
                if is_free and name in abandoned:
                    scratch.write(self._keys)
                    scratch.expect_in_aws()
                if is_free:
                    self._remove(scratch)

    def _remove(self, scratch: ScratchCluster) -> None:
        if scratch.may_exist:
            self._say(f"Cleaning up `{scratch.name}`. Ctrl-C does not stop this.")
        if left := scratch.remove():
            self.leftovers.append(left)

    def _try_all(self, scratch: ScratchCluster, interrupts: Interrupts) -> None:
        scratch.write(self._keys)
        held: set[str] = set()
        with scratch.open() as cluster:
            probes = Probes(self._cloud, scratch, cluster, self._keys)
            for assumption in ASSUMPTIONS:
                if not held.issuperset(assumption.needs):
                    continue
                self._say(f"{assumption.name}: {assumption.text}")
                finding = _tried(assumption, probes)
                if interrupts.first:  # what it broke off says nothing about AWS
                    return
                self._say(f"  {finding.result}{': ' * bool(finding.detail)}{finding.detail}")
                held |= {assumption.name} if finding.result == HELD else set()
                finding = replace(finding, detail=redacted(finding.detail, self._private))
                known = self._report.findings
                self._record(findings=[finding if f.name == finding.name else f for f in known])

    def _record(self, **fields: Any) -> None:
        self._report = replace(self._report, **fields)
        try:
            self._output.write_text(markdown(self._report), "utf-8")
        except OSError as error:
            self._say(f"Cannot write {self._output}: {error.strerror}")

    def _say(self, text: str) -> None:
        """The terminal may be gone, and that must not stop the clean-up."""
        with contextlib.suppress(Exception):
            if self._on_progress:
                self._on_progress(text)

    def _setting(self) -> dict[str, str]:
        is_alias = not self._image.startswith(("ami-", "ssm:"))
        return {
            "date": f"{datetime.now(timezone.utc):%Y-%m-%d}",
            "clustertool": version("clustertool"),
            "botocore": version("botocore"),
            "Python": f"{platform.python_version()} on {platform.system()}",
            "region": self._cloud.region,
            "instance type": self._type,
            "image": self._image if is_alias else "the user's own",
        }

    def _private_names(self) -> list[str]:
        aws, names = self._keys["aws"], [os.environ.get(name, "") for name in _SECRETS]
        with contextlib.suppress(OSError, KeyError):  # the user may have no name
            names.append(getpass.getuser())
        names += [socket.gethostname(), *self._caller.name.split("/")[1:], self._profile or ""]
        names += [*re.split(r"[@:,]", aws.get("bastion", "")), *aws.get("tags", {}).values()]
        return [
            name for name in (*names, *aws.get("tags", {})) if name != IMAGE
        ]  # everyone's login


def _tried(assumption: Assumption, probes: Probes) -> Finding:
    began = time.monotonic()
    try:
        result, detail = HELD, assumption.probe(probes)
    except ClusterToolError as error:
        result, detail = NOT_REACHED if isinstance(error, Undecided) else FAILED, str(error)
    except Exception as error:  # as when a reply lacks a field that we count on
        result, detail = FAILED, f"{type(error).__name__}: {error}"
    return Finding(assumption.name, assumption.text, result, detail, time.monotonic() - began)


def _flag(name: str, value: str) -> Item:
    return Item(value, "the command line", f"--{name}")
