"""What goes in a `.git` that has one commit's name, but neither its history nor all of its files.

git is given stand-ins for what it lacks, under refs/replace: one note for every file that stayed
home, and as many empty commits as `git describe` must count.
"""

from __future__ import annotations

import base64
import json
import os
import stat
from typing import Any

from ..files import read_bytes
from . import git_formats as formats

PACKED_FILE_BYTES = 1 << 20
PACKED_BYTES = 64 << 20
NOT_SHIPPED = b"clustertool did not ship this version of the file.\n"


class _Objects:
    def __init__(self, algorithm: str) -> None:
        self.algorithm = algorithm
        self.by_name: dict[str, tuple[str, bytes]] = {}
        self.refs: dict[str, str] = {}

    def add(self, kind: str, body: bytes) -> str:
        name = formats.name_of(self.algorithm, kind, body)
        self.by_name[name] = (kind, body)
        return name

    def replace(self, name: str, stand_in: str) -> None:
        if name != stand_in:
            self.refs[f"refs/replace/{name}"] = stand_in


def git_files(top: str, description: bytes) -> dict[str, bytes]:
    """By their paths in `.git`. The objects of unchanged files are made from the shipped ones."""
    described = json.loads(description)
    objects = _Objects(described["algorithm"])
    for kind, body in described["objects"]:
        objects.add(kind, base64.b64decode(body))
    index = _index(objects, top, described["index"])
    files = {name: os.fsencode(text) for name, text in described["files"].items()}
    if head := described["head"]:
        files.update(_history(objects, head, described["tree"], described["tags"]))
    objects.refs.update(described["refs"])
    note = objects.add("blob", NOT_SHIPPED)
    named = [one.name for one in index if one.mode != formats.SUBMODULE] + described["withheld"]
    for name in (name for name in named if name not in objects.by_name):
        objects.replace(name, note)
        objects.by_name[name] = objects.by_name[note]  # `git commit` asks if it exists
    pack, pack_index = formats.pack(objects.algorithm, objects.by_name)
    refs = "".join(f"{name} {ref}\n" for ref, name in sorted(objects.refs.items()))
    return {
        "objects/pack/pack-shipped.pack": pack,
        "objects/pack/pack-shipped.idx": pack_index,
        "packed-refs": os.fsencode(refs),
        "index": formats.index(objects.algorithm, index),
        **files,
    }


def _index(objects: _Objects, top: str, rows: list[list[Any]]) -> list[formats.Indexed]:
    index, room = [], PACKED_BYTES
    objects.add("blob", b"")  # which `git add -N` names
    for path, mode, name, stage, state in rows:
        status = os.lstat(top + path) if os.path.lexists(top + path) else None
        kind = status and stat.S_IFMT(status.st_mode)
        is_same = kind == stat.S_IFDIR and mode == formats.SUBMODULE
        if status and kind == stat.S_IFMT(mode) and status.st_size <= min(PACKED_FILE_BYTES, room):
            is_link = kind == stat.S_IFLNK
            content = os.fsencode(os.readlink(top + path)) if is_link else read_bytes(top + path)
            room -= status.st_size
            is_same = objects.add("blob", content) == name
            is_same = is_same and (is_link or not (status.st_mode ^ mode) & 0o100)
            # In a trial, a link that leads outside leads to a folder of the trial's own.
            is_same = is_same and not (is_link and os.path.isabs(content))
        # git cannot confirm a file that stayed home, or one that a filter such as LFS changed.
        is_trusted = state == "clean" and not is_same
        known = status if state == "clean" and kind == stat.S_IFREG else None
        flags = formats.INTENT_TO_ADD * (state == "intended")
        flags |= formats.SKIP_WORKTREE * (is_trusted and not status)  # no checkout makes it
        index.append(formats.Indexed(path, mode, name, stage, known, is_trusted, flags))
    return index


def _history(objects: _Objects, head: str, tree: str, tags: list[list[Any]]) -> dict[str, bytes]:
    """`tree` is the shipped folder's. A tag is its name, commit, distance and time if annotated."""
    header, _, message = objects.by_name[head][1].partition(b"\n\n")
    lines = header.split(b"\n")
    parents = [line[7:].decode() for line in lines if line.startswith(b"parent ")]
    seconds = int(next(line for line in lines if line.startswith(b"committer ")).split()[-2])
    if not objects.by_name.get(lines[0][5:].decode()):
        objects.replace(lines[0][5:].decode(), tree)
    known = {0: head, **({1: parents[0]} if len(parents) == 1 else {})}
    for name, commit, distance, tagged in tags:
        target = known.setdefault(distance, commit)
        text = f"object {target}\ntype commit\ntag {name}\ntagger {_signature(tagged)}\n\n{name}\n"
        objects.refs[f"refs/tags/{name}"] = (
            objects.add("tag", os.fsencode(text)) if tagged else target
        )
    parent = ""
    for distance in range(max([0, *(tag[2] for tag in tags)]), 0, -1):
        who = _signature(seconds - distance)
        text = f"tree {tree}\n{parent}author {who}\ncommitter {who}\n\nNot shipped\n"
        stand_in = objects.add("commit", text.encode())
        objects.replace(known.setdefault(distance, stand_in), stand_in)
        parent = f"parent {known[distance]}\n"
    if not parent:
        return {"shallow": f"{head}\n".encode()} if parents else {}
    if len(parents) > 1:
        lines[1 : 1 + len(parents)] = [parent.strip().encode()]
        objects.replace(head, objects.add("commit", b"\n".join(lines) + b"\n\n" + message))
    return {}


def _signature(seconds: int) -> str:
    return f"clustertool <clustertool> {max(seconds, 0)} +0000"
