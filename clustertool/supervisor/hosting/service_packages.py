"""The supervisor's Python environment on a host where we have no root."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path

import msgspec

from clustertool.errors import ClusterToolError, NodeError
from clustertool.ssh import transfer
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting import install
from clustertool.supervisor.hosting.service_checks import python_check
from clustertool.supervisor.hosting.service_scripts import Facts, ask, python_script, service_folder


class NoPackagesError(NodeError):
    pass


def install_packages(
    link: Link, deployment: Deployment, report: Callable[[str], None]
) -> list[str]:
    """Returns notes. The `search` extra comes now: later, nobody may be there to send wheels."""
    extras, notes = install.extras(), list[str]()
    while True:
        try:
            _install(link, deployment, install.requirements() + extras, report)
            return notes
        except NoPackagesError as error:
            if not extras:
                raise
            extras.pop()
            lacking = " or ".join(install.extras()[len(extras) :])
            notes = [f"Sweeps that need {lacking} will not work on this master. {error}"]


def _install(
    link: Link, deployment: Deployment, requirements: list[str], report: Callable[[str], None]
) -> None:
    from clustertool.supervisor.hosting import wheels

    patience_s = deployment.config.timeouts.launch_s

    def attempt(from_wheels: bool) -> Facts:
        values: dict[str, str | bool] = {
            "requirements": "\n".join(requirements),
            "from_wheels": from_wheels,
        }
        text = python_script(deployment, "supervisor_packages.sh", **values)
        return ask(link, text, "install the supervisor's packages", patience_s)

    def send(fill: Callable[[Path], None]) -> None:
        with tempfile.TemporaryDirectory() as folder:
            (source := Path(folder, "wheels")).mkdir()
            fill(source)
            transfer.put(link, source, f"{service_folder(deployment.label)}/")

    facts = attempt(False)
    if "no-python" in facts:
        check = python_check(facts)
        raise NodeError(f"{check.detail}. {check.fix}")
    if "no-pip" in facts:
        send(lambda folder: wheels.pack_pip(folder / "pip.whl"))
        facts = attempt(False)
    if "pip-failed" in facts:
        platform = msgspec.json.decode(facts["platform"], type=wheels.Platform)
        report(f"sending wheels for Python {platform.short_python}, which its own pip cannot get")
        try:
            send(lambda folder: wheels.download_wheels(requirements, platform, folder, patience_s))
        except NodeError:
            raise
        except ClusterToolError as error:
            raise NoPackagesError(
                f"The supervisor's packages cannot be had.\n  On the master: {facts['pip-failed']}"
                f"\n  Here, for its Python {platform.short_python} on {platform.machine}: {error}\n"
                "Give pip an index on either machine (pip config set global.index-url URL), or "
                "name a `python:` for which there are wheels."
            ) from None
        facts = attempt(True)
    if "ready" not in facts:
        said = facts.get("pip-failed", f"no pip runs with Python {facts.get('python')}")
        raise NoPackagesError(
            f"The supervisor's packages cannot be installed: {said}\n"
            "Check the room in your home folder there, or name another `python:`."
        )
