"""The owner-only folder on the master that holds the cluster's key, and the routes."""

from __future__ import annotations

import shlex

import msgspec

from clustertool.nodes.cluster_key.probe import known_hosts
from clustertool.nodes.scripts import run_script
from clustertool.ssh.commands import remote_path
from clustertool.ssh.link import Link
from clustertool.ssh.routes import KEY, KNOWN_HOSTS, ROUTES, Routes, key_folder


def read_routes(master: Link, label: str) -> Routes:
    """None that can be read are as good as none: `launch` finds them again."""
    text = f"cat {remote_path(f'{key_folder(label)}/{ROUTES}')} 2>/dev/null; true"
    try:
        return msgspec.json.decode(run_script(master, text, "read its routes"), type=Routes)
    except msgspec.DecodeError:
        return Routes()


def write_routes(master: Link, label: str, routes: Routes) -> None:
    files = {
        KNOWN_HOSTS: known_hosts(list(routes.others.values())),
        ROUTES: msgspec.json.encode(routes).decode(),
    }
    text = _enter(label) + "".join(
        f"printf %s {shlex.quote(content)} >draft.$$ && mv draft.$$ {name} || "
        "{ rm -f draft.$$; exit 1; }\n"
        for name, content in files.items()
    )
    run_script(master, text, "store its routes")


def make_key(master: Link, label: str, is_renewed: bool) -> str:
    """Unless a sound one is there. Returns the public half."""
    text = _enter(label) + (
        f"rm -f {KEY}\n" * is_renewed + f"chmod 600 {KEY} 2>/dev/null\n"
        f"ssh-keygen -y -P '' -f {KEY} 2>/dev/null && exit\n"
        f"rm -f {KEY}; ssh-keygen -q -t ed25519 -N '' -C '' -f {KEY} >&2 || exit\n"
        f"cat {KEY}.pub && rm {KEY}.pub"
    )
    return " ".join(run_script(master, text, "make the cluster's key").split()[:2])


def delete(master: Link, label: str) -> None:
    folder = remote_path(key_folder(label))
    text = f'rm -rf {folder} || exit; rmdir "$(dirname {folder})" 2>/dev/null; true'
    run_script(master, text, "delete the cluster's key")


def _enter(label: str) -> str:
    folder = remote_path(key_folder(label))
    return f"umask 077; mkdir -p {folder} && cd {folder} && chmod 700 . || exit\n"
