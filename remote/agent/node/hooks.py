"""A sweep's `on_finish` lines, on the master. Asked again, it repeats none that has ended."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING

from .. import AgentError
from ..files import locked, make_private, node_path, read_json, refresh, require_mount, write_json
from ..scope import Scope
from ..workspace.own_folders import claim_folder
from ..workspace.setup import run_lines

if TYPE_CHECKING:
    from ..protocol import FinishSweep, Shell

LOG = "on_finish.log"


def finish_sweep(scope: Scope, request: FinishSweep) -> dict[str, str]:
    """`lines` has each script by its text. Returns the failures, by the same."""
    best_dir, lines, round = request["best_dir"], request["lines"], request["round"]
    require_mount(request["mount"])
    folder = node_path(request["sweep_dir"])
    claim_folder(folder.parents[1])
    make_private(folder)
    env = {
        **request["shell"]["env"],
        "CLUSTERTOOL_SWEEP_DIR": str(folder),
        "CLUSTERTOOL_BEST_DIR": best_dir and str(node_path(best_dir)),
    }
    log = scope.folder / f"on_finish-{folder.name}.log"
    shell: Shell = {**request["shell"], "env": env}
    code = node_path(request["code"])
    with locked(log):
        refresh(folder)
        for name, text in request["tables"].items():
            (folder / f".{name}").write_bytes(text.encode())
            (folder / f".{name}").replace(folder / name)
        stamp = read_json(folder / ".on_finish.json") or {}
        ended: dict[str, str] = stamp["ended"] if stamp.get("round") == round else {}
        for text in (text for text in lines if text not in ended):
            try:
                if not best_dir and "CLUSTERTOOL_BEST_DIR" in lines[text]:  # it would mean `/`
                    log.write_text("")
                    raise AgentError(f"`on_finish` was not run, as no trial is best: {text}")
                run_lines(scope, "on_finish", [lines[text]], code, shell, log, "on_finish_timeout")
                ended[text] = ""
            except AgentError as error:
                ended[text] = str(error).replace(lines[text], text, 1)
            write_json(folder / ".on_finish.json", {"round": round, "ended": ended})
            with contextlib.suppress(OSError), (folder / LOG).open("ab") as kept:
                kept.write(f"$ {text}\n".encode() + log.read_bytes())
    return {text: problem for text, problem in ended.items() if problem}
