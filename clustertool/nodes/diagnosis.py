"""From what a node said to what is wrong with it, and the fix. No I/O."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping

from msgspec import Struct
from msgspec.structs import replace

from clustertool.config.cluster_file import ClusterConfig
from clustertool.config.script import PythonCall, ScriptImports
from clustertool.errors import NodeError, UnreachableError
from clustertool.model.check import FAILED, OK, WARNING, Check
from clustertool.model.host_ranges import fold
from clustertool.model.text import counted, size_text
from clustertool.ssh.logins import RefusedError

FULL_BYTES = 20_000_000
LOW_BYTES = 2_000_000_000

_CHOOSE = "Choose the Python in the cluster file: `activate: source /my/venv/bin/activate`"
_ON_PYPI = {  # where it is not the name that is imported
    "cv2": "opencv-python",
    "sklearn": "scikit-learn",
    "skimage": "scikit-image",
    "PIL": "pillow",
    "yaml": "pyyaml",
    "hydra": "hydra-core",
    "absl": "absl-py",
    "bs4": "beautifulsoup4",
    "dotenv": "python-dotenv",
    "git": "gitpython",
}


class Expected(Struct, frozen=True):
    config: ClusterConfig
    disks: dict[str, str]
    call: PythonCall | None
    needs: ScriptImports
    code_bytes: int
    pending: str  # what has not run yet and may install what is missing, such as "`setup`"
    links: dict[str, str] = {}  # of the workdir: where each leads on the nodes


def diagnose(
    facts: Mapping[str, str], expected: Expected, rented_gpus: int | None = None
) -> Iterator[Check]:
    """`rented_gpus` is how many the node's instance type has, where that is known."""
    config = expected.config
    if "no-agent" in facts:
        seen = f"only Python {facts['no-agent']}" if facts["no-agent"] else "no Python"
        place = f"`python: {config.python}` is" if config.python else "it has"
        fix = "Install Python 3.8+ there, or give its path under `python:` in the cluster file."
        yield Check("python", FAILED, f"{place} {seen}, and clustertool needs 3.8+", fix)
    yield from _environment(facts, expected)
    for name, path in expected.disks.items():
        yield _disk(facts, name, path, expected.code_bytes)
    for number, data in enumerate(config.data):
        if f"data{number}.missing" in facts:
            fix = f"Put it there, or correct {data.where}."
            yield _for_now(Check("data", FAILED, f"{data.source} does not exist", fix), expected)
    for number, (link, target) in enumerate(expected.links.items()):
        if f"link{number}.missing" in facts:
            detail = f"{target}, where the link `{link}` leads, does not exist"
            fix = "Create it under `setup`, or name the link in .gitignore."
            yield _for_now(Check("links", FAILED, detail, fix), expected)
    if rented_gpus != 0:  # an image for GPUs has nvidia-smi on any type, where it then fails
        yield from _gpus(facts, rented_gpus)


def _gpus(facts: Mapping[str, str], rented: int | None) -> Iterator[Check]:
    other = "use an `aws.image` with a driver for it" if rented else "give that host `gpus: []`"
    fix = f"Fix the driver; after an update, a reboot often does. Or {other}."
    seen = int(facts.get("gpus", 0))
    if "no-gpus" in facts:
        yield Check("gpus", FAILED, f"nvidia-smi fails: {facts['no-gpus']}", fix)
    elif rented and seen < rented and "amd-driver" not in facts:
        detail = f"its type has {counted(rented, 'GPU')}, but it sees {seen}"
        yield Check("gpus", FAILED, detail, fix)
    elif "gpus" in facts:
        yield Check("gpus", OK, counted(seen, "GPU"))


def _environment(facts: Mapping[str, str], expected: Expected) -> Iterator[Check]:
    python = facts.get("python", "").partition(" ")[0]
    if "no-activate" in facts:
        fix = "Correct `activate`. For `conda` or `module`, source its start-up file first."
        if expected.config.capabilities.on_this_machine:
            fix += " On `local`, ~ is the node's own home: give full paths."
        yield _for_now(Check("activate", FAILED, facts["no-activate"], fix), expected)
    elif "no-python" in facts:
        name = (expected.call and expected.call.python) or "python"
        fix = f"{_CHOOSE} Or write `python3` in the command." if facts["no-python"] else _CHOOSE
        yield _for_now(Check("python", FAILED, f"there is no `{name}`", fix), expected)
    elif "broken-python" in facts:
        yield Check("python", FAILED, f"it does not run: {facts['broken-python']}", _CHOOSE)
    elif "too-old" in facts:
        yield Check("python", FAILED, f"the command would get Python {facts['python']}", _CHOOSE)
    elif "syntax" in facts:
        detail = f"Python {python} cannot read {facts['syntax']}"
        yield Check("python", FAILED, detail, f"Fix that line, or use a newer Python.\n{_CHOOSE}")
    elif python:
        yield Check("python", OK, facts["python"])
    if "missing" in facts:
        yield from _packages(set(facts["missing"].split()), python, expected)


def _packages(missing: set[str], python: str, expected: Expected) -> Iterator[Check]:
    needs = expected.needs
    for result, files in ((FAILED, needs.required), (WARNING, needs.possible)):
        names = sorted(missing & files.keys())
        missing -= set(names)
        if not names:
            continue
        where = ", ".join(dict.fromkeys(files[name] for name in names))
        how = "imported by" if result == FAILED else "imported in a function of"
        wanted = " ".join(_ON_PYPI.get(n, n) for n in names if n not in sys.stdlib_module_names)
        install = f"Install it there, as with `setup: [pip install {wanted}]` in the cluster file."
        if expected.config.capabilities.on_this_machine:
            install = f"Install it: pip install {wanted}"
        fix = f"{install}\nIs it in another Python?" if wanted else "It comes with another Python."
        fix += f" {_CHOOSE}"
        detail = f"Python {python} lacks {', '.join(names)}, {how} {where}"
        yield _for_now(Check("packages", result, detail, fix), expected)


def _for_now(check: Check, expected: Expected) -> Check:
    if not expected.pending:
        return check
    return replace(check, result=WARNING, fix=f"{expected.pending} If not:\n{check.fix}")


def _disk(facts: Mapping[str, str], name: str, path: str, code_bytes: int) -> Check:
    label = "shared" if name == "shared" else "disk"
    make_room = (
        f"Free some space: `du -sh {path}/* {path}/.[!.]*` there shows what takes it. "
        "`shutdown --delete-storage` removes a cluster's old trials."
    )
    if f"{name}.missing" in facts:
        return Check(
            label, FAILED, f"{path} does not exist", "Create or mount it, or correct `shared.path`."
        )
    if why := facts.get(f"{name}.unwritable"):
        is_full = "space" in why or "quota" in why
        fix = make_room if is_full else "Give the login user the right to write there."
        return Check("disk" if is_full else label, FAILED, f"cannot write in {path}: {why}", fix)
    if not facts.get(f"{name}.free", "").isdigit():
        return Check("disk", OK, f"{path} can be written")
    free = 1024 * int(facts[f"{name}.free"])
    if free < LOW_BYTES + code_bytes:
        result = FAILED if free < FULL_BYTES + code_bytes else WARNING
        return Check("disk", result, f"{path} has only {size_text(free)} free", make_room)
    return Check("disk", OK, f"{path} has room")


def no_login(error: NodeError, config: ClusterConfig) -> Check:
    """Its name is left to the caller, who knows which nodes fail alike."""
    fix = ""
    if isinstance(error, RefusedError):
        fix = (
            "Check the user and `ssh.key`, or send your key with `ssh-copy-id`. sshd ignores keys "
            "that others can change; there, run: chmod go-w ~ ~/.ssh ~/.ssh/authorized_keys"
        )
    elif isinstance(error, UnreachableError):
        fix = "Check its entry under `hosts`, that it is on, and any VPN or ProxyJump it needs."
    return Check("", FAILED, str(error), fix if config.capabilities.uses_own_logins else "")


def folded(found: Mapping[str, list[Check]]) -> list[Check]:
    """Nodes with the same finding share a line. It names them, unless all are well."""
    nodes: dict[Check, list[str]] = {}
    for node, checks in found.items():
        for check in checks:
            nodes.setdefault(check, []).append(node)
    order = list(dict.fromkeys(check.name for check in nodes))
    return [
        check
        if check.result == OK and len(nodes[check]) == len(found)
        else replace(check, detail=f"{fold(nodes[check])}: {check.detail}")
        for check in sorted(nodes, key=lambda check: order.index(check.name))
    ]
