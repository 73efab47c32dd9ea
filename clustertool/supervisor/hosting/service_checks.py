"""What `doctor` and `launch` say of a master's Python, and of what restarts its supervisor."""

from __future__ import annotations

from clustertool.model.check import FAILED, OK, WARNING, Check
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment
from clustertool.supervisor.hosting.service_scripts import Facts, ask, python_script

PATIENCE_S = 180.0
NAME = "supervisor"
_ASK_FOR_ONE = "Ask its administrator for cron, or for: loginctl enable-linger YOUR_USER"


def check_service(link: Link, deployment: Deployment) -> list[Check]:
    """It leaves nothing behind."""
    text = python_script(deployment, "supervisor_examine.sh")
    facts = ask(link, text, "examine it", PATIENCE_S)
    return [python_check(facts), restart_check(facts)]


def python_check(facts: Facts) -> Check:
    if "no-python" in facts:
        found = f" (found {facts['no-python']})" if facts["no-python"] else ""
        fix = (
            "Name one under `python:` in the cluster file, or load one in `activate:` (such as "
            "`module load python`). Miniforge or uv installs one with no root. "
            "Or set `supervisor: here`."
        )
        return Check(NAME, FAILED, f"the master has no Python 3.10 or later{found}", fix)
    if "installed" in facts:
        packages = "its packages are installed"
    elif "no-pip" in facts:
        packages = "it has no pip, so `launch` brings one"
    elif "pip-failed" in facts:
        packages = "its pip reaches no package index, so `launch` sends the wheels"
    else:
        packages = "its pip reaches a package index"
    return Check(NAME, OK, f"the master has Python {facts['python']}; {packages}")


def restart_check(facts: Facts) -> Check:
    host, method = facts["host"], facts["method"]
    restarts = f"restarts the supervisor on {host} after a crash, a logout or a reboot"
    if "undone" in facts:
        what = "systemd unit or lingering" if method == "systemd" else "crontab line"
        return _unprotected(facts, f"its {what} has been removed", "Run: fab launch")
    if method == "systemd":
        lingering = "; lingering is switched on until `shutdown`" * ("our-lingering" in facts)
        return Check(NAME, OK, f"a systemd user unit {restarts}{lingering}")
    if "cron-is-silent" in facts:
        return _unprotected(facts, "cron has run none of its jobs for 3 minutes", _ASK_FOR_ONE)
    if method == "cron":
        return Check(NAME, OK, f"cron {restarts}")
    why = "its daemon does not run" if method == "stopped-cron" else facts.get("no-cron")
    cron = f"cron ({why})" if why else "cron"
    return _unprotected(facts, f"it allows you neither systemd lingering nor {cron}", _ASK_FOR_ONE)


def _unprotected(facts: Facts, why: str, fix: str) -> Check:
    ends = "a logout or a reboot" if "logout-kills" in facts else "a reboot"
    detail = (
        f"the supervisor on {facts['host']} comes back after a crash, but after {ends} only with "
        f"your next `fab` command: {why}"
    )
    return Check(NAME, WARNING, detail, fix)
