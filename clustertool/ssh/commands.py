"""Run a user's command on a host. It needs bash there, and nothing else."""

from __future__ import annotations

import itertools
import shlex
import threading
import time
from collections.abc import Callable, Mapping

from clustertool.errors import NodeError
from clustertool.ssh.link import Link
from clustertool.ssh.session import START_S, DeadlineError, MarkerFinder, Session, new_marker

STOP_WAIT_S = 2.5
STDERR_WAIT_S = 60.0
LINGER_S = 1.0  # a `tee` may still be passing output on when the shell exits

# The end is told by a marker on each stream, because a background job may hold them open for
# ever. Such a job writes through `relay`, which goes on reading once we have gone, so the job
# does not die of SIGPIPE. A line on standard input stops the command; a lost connection does not.
_WRAPPER = """\
relay() {{ cat || exec cat >/dev/null 2>&1; }}
exec 3<&0 0</dev/null
exec 2> >(relay >&2 3<&-)
exec > >(relay 2>/dev/null 3<&-)
set -m
( {exports}eval {script} ) 3<&- &
job=$!
{{ read -r _ <&3 && {{ kill -TERM -$job; sleep 2; kill -KILL -$job; }}; }} >/dev/null 2>&1 &
set +m
wait $job 2>/dev/null
printf '{end}%d\\n' $?
printf '{end}' >&2"""


def remote_path(path: str) -> str:
    """A path as a shell word. A relative one starts at the home folder."""
    if path.startswith("/"):
        return shlex.quote(path)
    return '"$HOME"/' + shlex.quote("." if path == "~" else path.removeprefix("~/") or ".")


def run_command(
    link: Link,
    script: str,
    env: Mapping[str, str],
    on_output: Callable[[str, bytes], None],
    timeout_s: float | None = None,
) -> int:
    """Returns the exit status. `on_output` gets "stdout" or "stderr", and the bytes."""
    marker, printed = new_marker()
    stdout, stderr = MarkerFinder(marker), MarkerFinder(marker)
    stderr_ended = threading.Event()

    def on_stderr(chunk: bytes) -> None:
        data, stderr.after = stderr.before(chunk) + stderr.after, b""
        if data:
            on_output("stderr", data)
        if stderr.found:
            stderr_ended.set()

    def read_to_end(session: Session) -> int:
        while not (stdout.found and b"\n" in stdout.after):
            chunk = session.receive()
            if not chunk:
                raise session.failure("the shell was killed")
            if data := stdout.before(chunk):
                on_output("stdout", data)
        stderr_ended.wait(STDERR_WAIT_S)
        status, _, late = stdout.after.partition(b"\n")
        for data in filter(None, itertools.chain([late], session.linger(LINGER_S))):
            on_output("stdout", data)
        return int(status)

    exports = "".join(f"export {name}={shlex.quote(value)}; " for name, value in env.items())
    wrapper = _WRAPPER.format(exports=exports, script=shlex.quote(script), end=printed)
    with Session(link, wrapper, on_stderr, min(timeout_s or START_S, START_S), script) as session:
        if timeout_s:
            session.deadline = time.monotonic() + timeout_s
        try:
            return read_to_end(session)
        except BaseException as error:
            if session.interrupt(b"stop\n"):
                stderr_ended.wait(STOP_WAIT_S)
            if isinstance(error, DeadlineError):
                raise NodeError(f"timed out after {timeout_s:g}s") from None
            raise
