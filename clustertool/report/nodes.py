"""What commands on nodes print."""

from __future__ import annotations

import math
from typing import Any

from clustertool.model.host_ranges import fold, names_in
from clustertool.model.node import NodeStatus, Occupant, short_command
from clustertool.model.node_results import CommandResult, NodeResult, StoppedProcess
from clustertool.model.outcomes import LaunchPlan, ShutdownReport
from clustertool.model.readiness import Readiness
from clustertool.model.scaling import ScalingStatus
from clustertool.model.text import clipped, counted, duration, paragraph, plain, problem, size_text
from clustertool.report.table import table

_WHY = {"gpu": "GPU", "python": "Python", "pattern": "idle.busy", "cpu": "CPU"}


def node_table(nodes: list[NodeStatus], with_occupants: bool = False) -> str:
    headers = ["node", "role", "address", "state", "slots", "gpus", "instance"]
    rows = [[n.name, n.role, n.address, n.state, _slots(n), _gpus(n), _instance(n)] for n in nodes]
    shown = [i for i in range(len(headers)) if i < 5 or any(row[i] for row in rows)]
    parts = [table([headers[i] for i in shown], [[row[i] for i in shown] for row in rows])]
    occupants = [(node, occupant) for node in nodes for occupant in node.occupants]
    if with_occupants and occupants:
        busy = [[n.name, o.user, o.pid or "", _why(o), clipped(_what(o), 70)] for n, o in occupants]
        parts.append(table(["node", "user", "pid", "busy with", "command"], busy))
    if problems := [problem(node.name, node.error) for node in nodes if node.error]:
        parts.append("\n".join(problems))
    return "\n\n".join(parts)


def by_problem(problems: dict[str, str]) -> list[str]:
    """Each problem once, after the nodes that have it."""
    nodes = {text: [n for n in problems if problems[n] == text] for text in problems.values()}
    return [problem(fold(names), text) for text, names in nodes.items()]


def scaling_lines(scaling: ScalingStatus) -> list[str]:
    """Why each worker that runs no trial is there, or is not."""
    texts = {name: f"kept, because {why}" for name, why in scaling.kept.items()}
    for name, left_s in scaling.release_in_s.items():
        when = duration(math.ceil(left_s / 60) * 60 if left_s > 60 else max(1, left_s))
        texts[name] = f"given back within {when}, unless it is in use or has files of yours"
    texts |= dict.fromkeys(scaling.released, "given back, until trials wait or: fab launch")
    return by_problem(texts)


def released_note(scaling: ScalingStatus, hosts: str) -> str:
    """For a command that was meant for all workers."""
    is_for_all = not {"all", "workers"}.isdisjoint(names_in(hosts))
    if not (is_for_all and scaling.released):
        return ""
    return (
        f"{fold(scaling.released)}: given back, so left out. To bring the workers back: fab launch"
    )


def idle_line(nodes: list[NodeStatus]) -> str:
    states = {node.state: [n.name for n in nodes if n.state == node.state] for node in nodes}
    return "  ".join(f"{state.capitalize()}: {fold(names)}." for state, names in states.items())


def launch_plan(plan: LaunchPlan) -> str:
    kept = [name for name in plan.nodes if name not in plan.added]
    steps = {"add": plan.added, "keep": kept, "remove": plan.removed}
    lines = [f"Would {verb} {fold(names)}." for verb, names in steps.items() if names]
    lines.append(f"The workdir is {counted(plan.files, 'file')}, {size_text(plan.bytes)}.")
    return "\n".join([*lines, *map(paragraph, [*plan.notes, *filter(None, [plan.obstacle])])])


def shutdown_summary(name: str, report: ShutdownReport, can_forget: bool = True) -> str:
    lines = [plain(warning) for warning in report.warnings]
    if report.cancelled:
        trials = counted(report.cancelled, "unfinished trial")
        lines.append(f"Stopped {trials}. Running the sweep again picks them up.")
    for folder in report.saved:
        has_logs = any(folder.glob("*/attempt-*.log"))  # only a node that answers can give those
        lines.append(f"Saved the results{' and logs' * has_logs} in {folder}")
    if report.storage and report.ok:
        lines.append(f"The trials' files are kept in {report.storage}")
        lines.append("To bring them here: fab fetch. To delete them: fab shutdown --delete-storage")
    lines += map(plain, report.notes)
    if report.leftovers:
        lines += [problem(node, text) for node, text in report.leftovers.items()]
        lines.append(f"`{name}` is not wholly shut down. Once that is fixed, run this again.")
        lines += ["If a node is gone for good, add: --forget NODE"] * can_forget
    else:
        lines.append(
            f"`{name}` is shut down." if report.was_running else f"`{name}` is not running."
        )
    return "\n".join(lines)


def stopped_table(results: list[NodeResult[list[StoppedProcess]]]) -> str:
    rows = [
        [
            result.node,
            p.pid,
            p.user,
            _trial_of(p.attempt),
            f"{p.fate}: {p.kind}" if p.kind else p.fate,
            clipped(short_command(p.command), 60),
        ]
        for result in results
        for p in result.value or ()
    ]
    if not rows:
        reached = [result.node for result in results if not result.error]
        return f"Nothing to stop on {fold(reached)}." if reached else "No node answered."
    return table(["node", "pid", "user", "trial", "result", "command"], rows)


def spared_notes(
    results: list[NodeResult[list[StoppedProcess]]], after: list[NodeStatus]
) -> list[str]:
    spared = [(r.node, p) for r in results for p in r.value or () if p.fate == "spared"]
    lines = [
        problem(node, f"the spared {p.kind} (pid {p.pid}) holds GPU {','.join(map(str, p.gpus))}.")
        for node, p in spared
        if p.gpus
    ]
    # In a container the driver lists the host's pids, or none.
    for node in (node for node in after if node.name in dict(spared)):
        if held := sorted({gpu for o in node.occupants if o.user == "unknown" for gpu in o.gpus}):
            text = f"a spared process may hold GPU {','.join(map(str, held))}"
            lines.append(problem(node.name, f"{text}: the driver does not say which one does."))
    lines += ["No trial starts on a GPU that is held."] * bool(lines)
    lines += ["To stop what was spared, and lose its unsaved state, add --all."] * bool(spared)
    return lines


def command_json(result: CommandResult) -> dict[str, Any]:
    fields = ("node", "exit", "stdout", "stderr", "error", "truncated")
    return {field: getattr(result, field) for field in fields}


def exit_text(result: CommandResult) -> str:
    return plain(result.error) if result.error else f"exit {result.exit}"


def _slots(node: NodeStatus) -> str:
    return "" if node.state == "unreachable" else str(node.slots)


def _gpus(node: NodeStatus) -> str:
    names = [gpu.name for gpu in node.gpus]
    return ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))


def _instance(node: NodeStatus) -> str:
    return (
        f"{node.instance.id} {node.instance.type} {node.instance.market}" if node.instance else ""
    )


def _why(occupant: Occupant) -> str:
    gpus = "GPU " + ",".join(map(str, occupant.gpus))
    if occupant.kind in ("trial", "other-trial"):
        kind = "a trial" if occupant.kind == "trial" else "another's trial"
        return f"{kind} on {gpus}" if occupant.gpus else kind
    if occupant.kind == "cpu":
        return f"{occupant.cpu_percent:.0f}% CPU"
    return gpus if occupant.gpus else _WHY[occupant.kind]


def _what(occupant: Occupant) -> str:
    if occupant.attempt:
        return f"{occupant.attempt.rsplit('.', 2)[0]} {_trial_of(occupant.attempt)}"
    return short_command(occupant.command)


def _trial_of(attempt_key: str) -> str:
    return attempt_key.split(".")[-2] if attempt_key else ""


def launch_summary(nodes: list[Readiness]) -> tuple[list[str], str, bool]:
    """The problems, the closing words, and whether the launch counts as a success."""
    unready = [node for node in nodes if not node.ready]
    problems = by_problem({node.node: node.stage for node in unready})
    members = [node for node in nodes if not node.removed]
    words = f"{len(nodes) - len(unready)} of {counted(len(members), 'node')} ready."
    pending = [node.node for node in unready if node.pending]
    if pending:
        words += f" The master goes on asking for {fold(pending)}; sweeps run on what is there."
    words = "\n".join([*(paragraph(text) for node in nodes for text in node.notes), words])
    has_workers = any(node.ready and node.node != "master" for node in nodes)
    return problems, words, not unready or (len(pending) == len(unready) and has_workers)
