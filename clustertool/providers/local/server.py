"""The SSH server of a `local` cluster: loopback only, and one key that only the user can read."""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import os
import struct
import sys
import termios
from collections.abc import Callable
from pathlib import Path
from typing import Any

import asyncssh

from clustertool.providers.local.folder import ADDRESS, HOST_KEY_ALIAS, TOKEN_VARIABLE, LocalFolder
from clustertool.store.cluster_state import StateFolder
from clustertool.util.files import write_atomically

CHUNK_BYTES = 1 << 16
Process = asyncssh.SSHServerProcess[bytes]


class _Server(asyncssh.SSHServer):
    def connection_requested(self, dest_host: str, *_: object) -> bool:
        return dest_host in (ADDRESS, "localhost", "::1")


async def _serve(folder: LocalFolder) -> None:
    host_key, client_key = _key(folder.host_key), _key(folder.client_key)
    write_atomically(
        folder.known_hosts, HOST_KEY_ALIAS.encode() + b" " + host_key.export_public_key()
    )

    async def listen(port: int) -> asyncssh.SSHAcceptor:
        return await asyncssh.create_server(
            _Server,
            ADDRESS,
            port,
            server_host_keys=[host_key],
            authorized_client_keys=asyncssh.import_authorized_keys(
                client_key.export_public_key().decode()
            ),
            process_factory=lambda process: _session(folder, process),
            encoding=None,
            agent_forwarding=False,
            gss_host=None,
            reuse_address=True,
        )

    try:  # the earlier port, where a supervisor that outlived us will look
        server = await listen(int(folder.port.read_text()))
    except (OSError, ValueError):
        server = await listen(0)
    write_atomically(folder.port, str(server.get_port()).encode())
    folder.daemon.announce_ready()
    while not folder.daemon.is_orphaned():
        await asyncio.sleep(2)


def _key(path: Path) -> asyncssh.SSHKey:
    """One that is damaged is replaced: nothing outside this folder knows it."""
    with contextlib.suppress(FileNotFoundError, asyncssh.KeyImportError):
        path.chmod(0o600)
        return asyncssh.read_private_key(path)
    key = asyncssh.generate_private_key("ssh-ed25519")
    write_atomically(path, key.export_private_key(), mode=0o600)
    return key


async def _session(folder: LocalFolder, process: Process) -> None:
    node = process.get_extra_info("username")
    if "/" in node or not folder.token(node).exists() or not folder.token(node).stat().st_size:
        process.stderr.write(f"there is no node {node}\n".encode())
        process.exit(1)
        return
    env = {**os.environ, "HOME": str(folder.home(node)), "PWD": str(folder.home(node))}
    env[TOKEN_VARIABLE] = folder.token(node).read_text()
    if process.term_type:
        env["TERM"] = process.term_type
        master, slave = os.openpty()
        _resize(master, *process.term_size[:2])
        theirs, to_child, from_child = [slave] * 3, os.dup(master), [master]
    else:
        (stdin, to_child), (out, stdout), (errors, stderr) = os.pipe(), os.pipe(), os.pipe()
        theirs, from_child = [stdin, stdout, stderr], [out, errors]
    child = await asyncio.create_subprocess_exec(
        *(["/bin/sh", "-c", process.command] if process.command else ["bash"]),
        cwd=folder.home(node),
        env=env,
        stdin=theirs[0],
        stdout=theirs[1],
        stderr=theirs[2],
        start_new_session=True,
        preexec_fn=(lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0)) if process.term_type else None,
    )
    for descriptor in set(theirs):
        os.close(descriptor)

    async def finish() -> None:
        outputs = zip(from_child, (process.stdout, process.stderr), strict=False)
        await asyncio.gather(*(_copy_out(*pair) for pair in outputs))
        status = await child.wait()
        process.exit(status if status >= 0 else 128 - status)

    # As with sshd, a closed channel closes the child's streams but does not signal it.
    feeding = asyncio.create_task(_copy_in(process, to_child))
    finishing = asyncio.create_task(finish())
    await process.wait_closed()
    finishing.cancel()
    await asyncio.wait([feeding], timeout=1)
    feeding.cancel()


async def _copy_out(descriptor: int, writer: asyncssh.SSHWriter[bytes]) -> None:
    loop = asyncio.get_running_loop()
    try:
        with contextlib.suppress(OSError, asyncssh.Error):
            while True:
                await _ready(descriptor, loop.add_reader, loop.remove_reader)
                data = os.read(descriptor, CHUNK_BYTES)
                if not data:
                    return
                writer.write(data)
                await writer.drain()
    finally:
        os.close(descriptor)


async def _copy_in(process: Process, descriptor: int) -> None:
    loop = asyncio.get_running_loop()
    os.set_blocking(descriptor, False)
    try:
        with contextlib.suppress(OSError, asyncssh.Error):
            while not process.stdin.at_eof():
                try:
                    data = await process.stdin.read(CHUNK_BYTES)
                except asyncssh.TerminalSizeChanged as size:
                    _resize(descriptor, size.width, size.height)
                    continue
                while data:
                    await _ready(descriptor, loop.add_writer, loop.remove_writer)
                    data = data[os.write(descriptor, data) :]
    finally:
        os.close(descriptor)


async def _ready(descriptor: int, watch: Callable[..., Any], unwatch: Callable[..., Any]) -> None:
    ready = asyncio.Event()
    watch(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        unwatch(descriptor)


def _resize(terminal: int, width: int, height: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("HHHH", height, width, 0, 0))


if __name__ == "__main__":
    local = LocalFolder(StateFolder(Path(sys.argv[1])))
    local.daemon.become()
    asyncio.run(_serve(local))
