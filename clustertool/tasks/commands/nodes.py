"""Tasks on chosen nodes."""

from __future__ import annotations

import functools
import shlex
import subprocess
import threading
from typing import TYPE_CHECKING

from clustertool.errors import ClusterToolError, InputError
from clustertool.model.text import counted, problem
from clustertool.tasks.decorator import command as task
from clustertool.tasks.flags import or_all, required, seconds, whole_number
from clustertool.tasks.invocation import Invocation
from clustertool.tasks.output import note, print_results
from clustertool.tasks.terminal.ticker import ticking
from clustertool.util.trace import trace

if TYPE_CHECKING:
    from clustertool.model.node_results import CommandResult, Mount


ONE_NODE_HELP = "One node. Default: the master."
KILL_HELP = {
    "trials_only": "Stop this cluster's trials, and leave other Python alone.",
    "all": "Stop notebooks, editors' servers, prompts and monitors too.",
    "grace": "How long after TERM comes KILL. Default: 10s.",
}


@task(
    command="What to run in bash, in each node's home folder.",
    timeout="Stop it after this long, as in 30s or 5m.",
    stream="Print lines as they come, in place of folding identical output at the end.",
)
def run_command(
    run: Invocation,
    command: str | None = None,
    hosts: str | None = None,
    timeout: str | None = None,
    stream: bool = False,
    json: bool = False,
) -> bool:
    """Run a command on all nodes, or on --hosts, in parallel."""
    from clustertool.report import nodes as show
    from clustertool.results.export import to_json
    from clustertool.tasks.terminal.node_output import LinePrinter, print_folded

    if stream and json:
        raise InputError("--stream and --json are both given. Keep one of them.")
    printer = LinePrinter()
    ended: list[CommandResult] = []
    try:
        ended = run.cluster.run(
            required("command", command, "'nvidia-smi'"),
            or_all(hosts),
            timeout_s=seconds("timeout", timeout),
            on_output=printer if stream else None,
            on_result=ended.append,
        )
    finally:  # after Ctrl-C too, so that one hung node does not hide the others
        printer.finish()
        if json and ended:
            print(to_json([show.command_json(result) for result in ended]))
        elif not stream:
            print_folded(ended)
        for result in ended if stream else ():
            if not result.ok:
                note(f"{result.node}: {show.exit_text(result)}")
    note_released(run, hosts)
    return all(result.ok for result in ended)


@task(**KILL_HELP)
def kill_python(
    run: Invocation,
    hosts: str | None = None,
    trials_only: bool = False,
    all: bool = False,
    grace: str | None = None,
    dry_run: bool = False,
    yes: bool = False,
    json: bool = False,
) -> bool:
    """Stop your Python processes, and this cluster's trials, on --hosts."""
    chosen = required("hosts", hosts, "worker-1,worker-2. For every node: fab kill-all-python")
    return _kill(run, chosen, trials_only, all, grace, dry_run, yes, json)


@task(**KILL_HELP)
def kill_all_python(
    run: Invocation,
    trials_only: bool = False,
    all: bool = False,
    grace: str | None = None,
    dry_run: bool = False,
    yes: bool = False,
    json: bool = False,
) -> bool:
    """Stop your Python processes, and this cluster's trials, on every node."""
    return _kill(run, "all", trials_only, all, grace, dry_run, yes, json)


@task()
def sync(run: Invocation, hosts: str | None = None) -> bool:
    """Send the workdir's changes to each node's copy, which run-command calls {{workdir}}."""
    from clustertool.model.text import size_text

    with ticking("sending the workdir's changes"):
        shipped = run.cluster.sync(or_all(hosts))
    return print_results(
        shipped,
        lambda s: f"sent {counted(s.files, 'file')} ({size_text(s.bytes)}), removed {s.removed}",
    )


@task(local="A file or folder here.", remote="Where it goes. Default: the home folder.")
def put(
    run: Invocation, local: str | None = None, remote: str = "~/", hosts: str | None = None
) -> bool:
    """Copy a file or a folder to the nodes."""
    with ticking(f"copying {local}"):
        results = run.cluster.put(required("local", local, "notes.txt"), remote, or_all(hosts))
    note_released(run, hosts)
    return print_results(results, str)


@task(
    remote="A file or folder on the nodes; not a pattern.",
    local="The folder to write in; each node gets a subfolder.",
)
def get(
    run: Invocation,
    remote: str | None = None,
    local: str = "clustertool-results",
    hosts: str | None = None,
) -> bool:
    """Copy a file or a folder from the nodes."""
    with ticking(f"copying {remote}"):
        results = run.cluster.get(required("remote", remote, "logs/"), local, or_all(hosts))
    note_released(run, hosts)
    return print_results(
        results, lambda files: str(files[0]) if len(files) == 1 else counted(len(files), "file")
    )


@task(hosts=ONE_NODE_HELP, command="Run this on a terminal there, in place of a shell.")
def ssh(run: Invocation, hosts: str | None = None, command: str | None = None) -> int:
    """Open a shell on a node."""
    program, *arguments = run.cluster.ssh_command("master" if hosts is None else hosts)
    options = ["-oRemoteCommand=none", *["-t"] * run.on_terminal] if command else []
    words = [program, *options, *arguments, *([command] if command else [])]
    trace("run", shlex.join(words))
    try:
        return subprocess.call(words)
    except FileNotFoundError:
        raise ClusterToolError(
            "There is no `ssh` program here. Install OpenSSH's client."
        ) from None


@task(
    hosts=ONE_NODE_HELP,
    port="The port on the node.",
    local_port="The port here; 0 takes a free one. Default: the same as --port.",
)
def forward(
    run: Invocation,
    port: str | None = None,
    local_port: str | None = None,
    hosts: str | None = None,
) -> bool:
    """Reach a node's port, such as TensorBoard's, on this machine until Ctrl-C."""
    node = "master" if hosts is None else hosts
    there = whole_number("port", required("port", port, "6006"), least=1) or 0
    here = whole_number("local-port", port if local_port is None else local_port) or 0
    with run.cluster.forward(
        there, node, local_port=here, on_error=lambda error: note(problem(node, str(error)))
    ) as listening:
        print(f"http://127.0.0.1:{listening} leads to port {there} on {node}.", flush=True)
        note("Ctrl-C ends it.")
        return threading.Event().wait()


def note_released(run: Invocation, hosts: str | None) -> None:
    from clustertool.report.nodes import released_note

    if text := released_note(run.cluster.scaling(refresh=False), or_all(hosts)):
        note(text)


def _kill(
    run: Invocation,
    hosts: str,
    trials_only: bool,
    everything: bool,
    grace: str | None,
    dry_run: bool,
    yes: bool,
    as_json: bool,
) -> bool:
    from clustertool.model.node_results import problem_of
    from clustertool.report import nodes as show
    from clustertool.results.export import to_json

    cluster, grace_s = run.cluster, seconds("grace", grace) or 10
    cluster.require("kill-python")
    # Once: `busy` may mean other nodes a moment later.
    names = cluster.node_names(hosts, with_absent=True)
    kill = functools.partial(cluster.kill_python, names, trials_only=trials_only, all=everything)
    if run.on_terminal and not (yes or dry_run):
        found = kill(dry_run=True)
        if count := sum(p.fate != "spared" for result in found for p in result.value or ()):
            note(show.stopped_table(found))
            run.confirm(f"Stop {counted(count, 'process')}?", yes)
    results = kill(dry_run=dry_run, grace_s=grace_s)
    problems = {result.node: text for result in results if (text := problem_of(result))}
    after = []
    if as_json:
        print(to_json([{"node": r.node, "processes": r.value, "error": r.error} for r in results]))
    else:
        print(show.stopped_table(results) if results else "These workers have no instance now.")
        reached = [result.node for result in results if not result.error]
        if reached and not dry_run:
            after = cluster.nodes(reached)
            print(show.idle_line(after))
    for line in show.spared_notes(results, after):
        note(line)
    for node, text in problems.items():
        note(problem(node, text))
    unfinished = {} if dry_run else cluster.unfinished()
    for name in (sweep.address for sweep in cluster.sweeps() if sweep.name in unfinished):
        note(f"These nodes take no more trials of {name} until: fab resume --name {name}")
    return not problems


@task()
def setup_nfs(run: Invocation, hosts: str | None = None) -> bool:
    """Mount the shared storage where it is missing, and check that the nodes share it."""

    def describe(mount: Mount) -> str:
        hidden = "; files that were in that folder are now hidden under the mount, and untouched"
        return "already mounted" if mount.was_mounted else "mounted" + hidden * mount.hides_files

    with ticking("mounting"):
        mounts = run.cluster.setup_nfs(or_all(hosts))
    return print_results(mounts, describe)


@task()
def get_hosts(run: Invocation, output: str = "clustertool-results") -> bool:
    """Write hosts, hosts_alias, hosts_address and an MPI or DeepSpeed hostfile."""
    files, missing = run.cluster.write_host_files(output)
    print("\n".join(map(str, files)))
    for node, why in missing.items():
        note(problem(node, f"left out, because it is unreachable: {why}"))
    note_released(run, None)
    return not missing
