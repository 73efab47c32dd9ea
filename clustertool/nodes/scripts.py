"""The shell scripts of `remote/shell`, with their values. The values are never run as shell."""

from __future__ import annotations

import shlex

from clustertool.bundled import bundled
from clustertool.ssh.link import Link
from clustertool.ssh.session import Session


def script(*names: str, **values: str | int | bool) -> str:
    words = {name: int(v) if isinstance(v, bool) else v for name, v in values.items()}
    lines = [f"{name}={shlex.quote(str(word))}\n" for name, word in words.items()]
    return "".join([*lines, *((bundled("remote") / "shell" / n).read_text() for n in names)])


def run_script(link: Link, text: str, doing: str, patience_s: float = 90) -> str:
    """Returns its output. A failure reads "could not `doing`", and then what the script said."""
    shown = f"a script to {doing}" if "\n" in text else text  # those with values may hold a key
    with Session(link, text, shown=shown) as session:
        session.patience_s = patience_s
        return session.finish(doing).decode(errors="replace")
