"""Ask a node all that `doctor` wants to know, with no agent: uploading one would leave files."""

from __future__ import annotations

import json
import secrets
import shlex
from collections.abc import Mapping

from clustertool.config.cluster_file import ClusterConfig
from clustertool.config.script import PythonCall, ScriptImports
from clustertool.nodes.agent import PYTHONS
from clustertool.nodes.scripts import run_script, script
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.util.masking import masked

PATIENCE_S = 90

Facts = dict[str, str]  # as remote/shell/examine.sh names them


def questions(
    config: ClusterConfig,
    disks: Mapping[str, str],
    workdir: str,
    call: PythonCall | None,
    needs: ScriptImports,
    links: Mapping[str, str],
) -> str:
    """`disks` are the folders that trials will write in, by the name that their facts get."""
    sources = {name: text.decode("latin-1") for name, text in needs.sources.items()}
    asked = {"sources": sources, "packages": sorted({*needs.required, *needs.possible})}
    values = {
        "activate": config.activate,
        "token": secrets.token_hex(4),
        "needs": json.dumps(asked),
    }
    own = config.python and (remote_path if "/" in config.python else shlex.quote)(config.python)
    lines = [
        f"agent_python {own or PYTHONS}",
        *(f"disk {name} {remote_path(path)}" for name, path in disks.items()),
        *(
            f"folder data{n} {remote_path(d.source)}"
            for n, d in enumerate(config.data)
            if d.on_node
        ),
        *(f"folder link{n} {shlex.quote(target)}" for n, target in enumerate(links.values())),
        *["gpus"] * (not config.capabilities.queues_jobs),
        f"(activated {remote_path(workdir)} && {_trial_python(call)}); true",
    ]
    return script("examine.sh", **values) + "\n".join(lines)


def _trial_python(call: PythonCall | None) -> str:
    if call and call.python.startswith("~/"):
        return f"trial_python {remote_path(call.python)}"
    if call:
        return f"trial_python {shlex.quote(call.python) if call.python else 'python python3'}"
    return "true"


def examine(link: Link, text: str, env: Mapping[str, str], hidden: list[str]) -> Facts:
    exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
    said = masked(run_script(link, exports + text, "examine it", PATIENCE_S), hidden)
    return {name: value.strip() for name, _, value in (n.partition("\t") for n in said.split("\n"))}
