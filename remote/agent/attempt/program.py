"""Start an attempt's command, and tell how it exited."""

from __future__ import annotations

import json
import os
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Callable

from ..checkpoints.layouts import CHECKPOINT_DIR
from ..crashes.watch import Crash, examine, has_piped_jobs, tail_at_crash, watched
from ..files import node_path
from ..scope import ATTEMPT_KEY, Scope
from ..shell import activated, start_bash
from ..trial_folder.contents import KEPT
from ..workspace.imports import WITH_STARTUP, import_variables
from .ports import reserve_port
from .records import AttemptRecord
from .role import RankRole

if TYPE_CHECKING:
    from ..protocol import AttemptEnd, AttemptSpec


class Program:
    def __init__(
        self,
        scope: Scope,
        spec: AttemptSpec,
        record: AttemptRecord,
        folder: Path,
        role: RankRole,
        note: Callable[[str], None],
    ) -> None:
        self._scope, self._spec, self._record, self._folder = scope, spec, record, folder
        self._role, self._note = role, note
        self._command = ""
        self._crash: Crash | None = None
        self._doubt = ""
        self._port: socket.socket | None = None

    @property
    def pid(self) -> int:
        return self._child.pid

    def start(self, checkpoint: Path | None) -> int:
        """Returns the descriptor of its output."""
        spec = self._spec
        read_end, write_end = os.pipe()
        script = spec["resume_script"] if checkpoint else spec["script"]
        template, copies = node_path(spec["template"]), spec["copies"]
        env = import_variables(self._scope, template, spec["work"], self._folder, copies, script)
        env.update(self._environment())
        keeps_jobs = has_piped_jobs(script)
        self._command, script = script, watched(script, self._record.trace, self._folder)
        script = spec["exports"] + self._role.launched(script)
        script = activated(spec["activate"], WITH_STARTUP + script)
        if checkpoint:
            env["CLUSTERTOOL_CHECKPOINT"] = str(checkpoint)
        if spec["tty"]:
            from .terminal import open_terminal

            write_end = open_terminal(write_end)
            env.setdefault("TERM", "xterm")
            # When we stop the shell, its terminal hangs up on programs that are still saving.
            script = "trap '' HUP; " * (spec["stop_signal"] != "HUP") + script
        work = self._folder / spec["work"]
        # Referenced to the end: a Popen that is collected would reap the child before we do.
        self._child = start_bash(self._scope, script, work, env, write_end, spec["tty"], keeps_jobs)
        os.close(write_end)
        return read_end

    def ended(self, status: int) -> int:
        """The exit code for what `os.wait` gave, or that of a program which crashed unheeded."""
        signalled = os.WIFSIGNALED(status)
        code = 128 + os.WTERMSIG(status) if signalled else os.WEXITSTATUS(status)
        self._child.returncode = code  # or Popen would wait for that pid again
        if self._port:
            self._port.close()
        try:
            self._crash, self._doubt = examine(
                self._command, self._record.trace, self._folder, code
            )
        except Exception as error:  # or the attempt would never end
            self._note(f"only the shell's own status counts, as its trace is unclear: {error!r}")
        if self._crash and self._crash.is_last and self._crash.status == code:
            self._crash = None  # nothing hid it
        return self._crash.status if self._crash else code

    def crash_facts(self, log: str) -> AttemptEnd:
        """For the attempt's end, once the log is whole."""
        if self._doubt:
            self._note(f"a part of it crashed, and may not have been handled: {self._doubt}")
            return {"doubted_crash": self._doubt}
        if not self._crash:
            return {}
        facts: AttemptEnd = {"crashed": self._crash.command, "tail": tail_at_crash(log)}
        if self._spec["gang"] and self._crash.rank is not None:
            facts["rank"] = self._crash.rank
        return facts

    def _port_variables(self) -> dict[str, str]:
        """The nodes of a gang agree on a port of their own."""
        if self._spec["gang"]:
            return {}
        self._port = reserve_port()
        port = str(self._port.getsockname()[1])
        return {
            "MASTER_PORT": port,
            "CLUSTERTOOL_PORT": port,
            "CLUSTERTOOL_PORTS": self._record.ports,
        }

    def _environment(self) -> dict[str, str]:
        may_stall = self._spec["limits"]["stall_after_s"]
        # A rank on another node could be writing in a file that we replace, and NFS would fail it.
        links_saves = self._spec["mount"] and not self._spec["gang"]
        return {
            **self._port_variables(),
            **self._spec["env"],
            **self._role.variables({**os.environ, **self._spec["env"]}),
            ATTEMPT_KEY: self._spec["key"],
            "CLUSTERTOOL_ATTEMPT": str(self._spec["number"]),
            "CLUSTERTOOL_PARAMS": json.dumps(self._spec["params"]),
            "CLUSTERTOOL_TRIAL_DIR": str(self._folder),
            "CLUSTERTOOL_CHECKPOINT_DIR": f"{self._folder}/{CHECKPOINT_DIR}",
            "CLUSTERTOOL_SWEEP_DIR": os.path.dirname(self._folder),
            "CLUSTERTOOL_STOP_SIGNAL": self._spec["stop_signal"],
            "CLUSTERTOOL_STACKS": self._record.stacks if may_stall else "",
            **({"CLUSTERTOOL_KEPT": f"{self._folder}/{KEPT}"} if links_saves else {}),
        }
