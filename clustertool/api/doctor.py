"""`doctor`: find what would go wrong before time or money is spent. It leaves nothing behind."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from msgspec.structs import replace

from clustertool.config.script import (
    PythonCall,
    ScriptImports,
    find_script,
    imports_of,
    python_call,
)
from clustertool.config.sweep_file import SweepSource, default_sweep_file, read_sweep
from clustertool.errors import ClusterToolError, InputError, NodeError
from clustertool.model.check import FAILED, OK, WARNING, Check
from clustertool.model.host_ranges import fold
from clustertool.model.node import Node, node_variables
from clustertool.model.plan import SweepPlan
from clustertool.model.text import counted, size_text
from clustertool.nodes.diagnosis import Expected, diagnose, folded, no_login
from clustertool.nodes.examine import Facts, examine, questions
from clustertool.nodes.group import NodeGroup
from clustertool.nodes.nfs import check_sharing
from clustertool.nodes.ship.workdir import Entry, outside_links
from clustertool.providers.base import Provider
from clustertool.ssh.link import Link
from clustertool.store.cluster_state import Deployment
from clustertool.util.fanout import fan_out
from clustertool.util.home import state_home
from clustertool.util.progress import progress

_SUPPLIED = ("trialkit",)  # by the agent


def run_checks(provider: Provider, sweep: SweepSource | None) -> list[Check]:
    doctor = _ClusterChecks(provider)
    checks = [doctor.check_files(), *doctor.check_sweep(sweep), *provider.check_account()]
    try:
        checks += doctor.check_nodes()
    except ClusterToolError as error:
        checks.append(Check("nodes", FAILED, str(error)))
    return checks


class _ClusterChecks:
    def __init__(self, provider: Provider) -> None:
        context = provider.context
        self._provider, self._context, self._config = provider, context, context.config
        known = context.state.read() or Deployment(id="doctor", config=self._config)
        self._launched = known.config if known.launched else None
        self._deployment = replace(known, config=self._config)
        self._group = NodeGroup(context.pool, self._deployment)
        self._files: dict[str, Entry] | None = None
        self._plan: SweepPlan | None = None
        self._call: PythonCall | None = None
        self._needs = ScriptImports({}, {}, {})

    def check_files(self) -> Check:
        try:
            files = [entry for entry in self._provider.check_inputs() if entry.kind != "folder"]
        except ClusterToolError as error:
            return Check("files", FAILED, str(error))
        self._files = {entry.path: entry for entry in files}
        size = size_text(sum(entry.size for entry in files))
        return Check("files", OK, f"the workdir is {counted(len(files), 'file')}, {size}")

    def check_sweep(self, sweep: SweepSource | None) -> list[Check]:
        try:
            sweep = default_sweep_file("grid-search.yaml") if sweep is None else sweep
        except InputError:
            return []
        try:
            config = read_sweep(sweep)
        except InputError as error:
            return [Check("sweep", FAILED, str(error))]
        self._plan, self._call = config.plan, python_call(config.plan.command.text)
        call, files = self._call, self._files or {}
        script = find_script(call, files) if call and call.script else None
        if script:
            self._needs = imports_of(script, Path(self._config.workdir), files)
            for name in _SUPPLIED:
                self._needs.required.pop(name, None)
                self._needs.possible.pop(name, None)
            detail = f"`{config.name}` runs {script}"
        elif call and call.is_module and self._files is not None:
            self._needs.required[call.script.partition(".")[0]] = "the command"
            detail = f"`{config.name}` runs the module {call.script}"
        elif call and call.script and self._files is not None and call.script[0] not in "/~":
            fix = "Correct `command` or `workdir`. What .gitignore names is not shipped."
            result = WARNING if config.plan.before or self._config.setup else FAILED
            return [Check("sweep", result, f"the workdir has no {call.script}", fix)]
        else:
            detail = f"`{config.name}` is valid; what its command imports is not checked"
        return [Check("sweep", OK, detail), *(Check("sweep", WARNING, n) for n in config.notices)]

    def check_nodes(self) -> list[Check]:
        config, nodes = self._config, self._provider.nodes()
        progress.begin("checking the nodes")
        expected = self._expected()
        workdir = self._deployment.workdir
        text = questions(config, expected.disks, workdir, self._call, self._needs, expected.links)
        secrets = self._context.pool.keyring.secrets
        passed_on = {name: secrets[name] for name in config.secrets if name in secrets}
        env = {**config.env, **passed_on, **(self._plan.env if self._plan else {})}

        def ask(node: Node, link: Link) -> Facts:
            return examine(link, text, env | node_variables(node, nodes), list(secrets.values()))

        if not nodes:  # it is not launched for this
            with self._provider.stand_in_node() as stand_in:
                if not stand_in:
                    later = "none runs yet; after launch, doctor checks them too"
                    return [Check("nodes", OK, later)]
                facts = ask(*stand_in)
            return self._with_packages(
                folded({"this machine": list(diagnose(facts, expected))}), [facts]
            )
        answers = fan_out(lambda n: ask(n, self._group.link(n)), nodes, config.ssh.parallel)
        seen: dict[Node, Facts] = {}
        silent: dict[Check, list[str]] = {}
        for node, answer in zip(nodes, answers, strict=True):
            if isinstance(answer, NodeError):
                silent.setdefault(no_login(answer, config), []).append(node.name)
            else:
                seen[node] = answer
        found = {
            node.name: list(diagnose(facts, expected, self._gpus_of(node)))
            for node, facts in seen.items()
        }
        return [
            *[Check("nodes", OK, f"{len(seen)} of {len(nodes)} answer")] * bool(seen),
            *(replace(check, name=fold(names)) for check, names in silent.items()),
            *self._keys(nodes),
            *self._with_packages(folded(found), list(seen.values())),
            *self._sharing(seen, expected),
            *self._provider.check_nodes(self._deployment, seen),
        ]

    def _gpus_of(self, node: Node) -> int | None:
        return 0 if node.gpus == () else self._provider.expected_gpus(node)

    def _expected(self) -> Expected:
        config, launched, files = self._config, self._launched, self._files or {}
        disks = {"home": "~"}
        if (
            config.capabilities.on_this_machine
        ):  # its homes and `shared` are made when they are needed
            wanted = {"home": state_home(), "shared": config.shared and Path(config.shared)}
            disks = {name: _nearest_folder(path) for name, path in wanted.items() if path}
        elif config.shared and not (config.nfs or config.file_system):
            disks["shared"] = config.shared
        elif config.shared and launched:
            disks["shared"] = self._deployment.storage
        setups = [(c.setup, c.master.setup, c.workers.setup) for c in (config, launched) if c]
        named = {os.path.normpath(word) for word in re.findall(r"[\w./-]+", config.activate)}
        pending = ""
        if any(setups[0]) and (not launched or setups[0] != setups[1]):
            pending = "`setup` has not run yet, and may fix this: launch, then run doctor again."
        elif not launched and named & files.keys():
            pending = "`activate` reads a file that launch will ship: run doctor again after it."
        elif self._plan and self._plan.before:
            pending = "The sweep's `before` may fix this."
        size = sum(entry.size for entry in files.values())
        links = outside_links(files.values())
        return Expected(config, disks, self._call, self._needs, size, pending, links)

    def _with_packages(self, checks: list[Check], seen: list[Facts]) -> list[Check]:
        count = len({*self._needs.required, *self._needs.possible})
        if count and seen and all(facts.get("missing") == "" for facts in seen):
            return [*checks, Check("packages", OK, f"{counted(count, 'import')} found")]
        return checks

    def _keys(self, nodes: list[Node]) -> Iterator[Check]:
        """Our own login takes such a key, but `ssh` refuses it, and others can read it."""
        files: set[str] = set()
        for node in nodes:
            with contextlib.suppress(NodeError):
                files.update(self._context.pool.settings(node.target).identity_files)
        for file in sorted(f for f in files if os.path.isfile(f) and not f.endswith(".pub")):
            status, fix = os.stat(file), f"chmod 600 {shlex.quote(file)}"
            if not os.access(file, os.R_OK):
                yield Check("keys", FAILED, f"you cannot read {file}", f"As its owner: {fix}")
            elif status.st_mode & 0o077 and status.st_uid == os.getuid():
                mode = f"{status.st_mode & 0o777:o}"
                yield Check("keys", FAILED, f"{file} is open to others (mode {mode})", fix)

    def _sharing(self, seen: dict[Node, Facts], expected: Expected) -> Iterator[Check]:
        config, folder = self._config, expected.disks.get("shared")
        nodes = [
            n for n, f in seen.items() if not f.keys() & {"shared.missing", "shared.unwritable"}
        ]
        if not folder or len(nodes) < 2:
            return
        if problems := check_sharing(self._group, self._deployment, nodes, folder):
            detail = (
                f"{fold(problems)}: {config.shared} is not the folder that {nodes[0].name} sees"
            )
            fix = "Mount one export there on every node, as `shared.nfs` does, or remove `shared`."
            yield Check("shared", FAILED, detail, "Run: fab setup-nfs" if nodes[0].nfs else fix)
        else:
            yield Check("shared", OK, f"{counted(len(nodes), 'node')} share {config.shared}")


def _nearest_folder(path: Path) -> str:
    return str(next(folder for folder in (path, *path.parents) if folder.is_dir()))
