"""Send trials' files to the controller."""

from __future__ import annotations

import fnmatch
import os
import sys
import tarfile

from .files import node_path, send_message
from .scope import Scope
from .workspace import own_files

RECORDS = ("params.json", "result.json", "attempt-*.log", "metrics-*.jsonl")


def pack(scope: Scope, folders: list[list[str]], outputs: bool) -> None:
    """Say which folders are gone, then write a tar stream of the others, each under its name."""
    roots = [(name, node_path(folder)) for name, folder in folders]
    send_message({"gone": [name for name, root in roots if not root.is_dir()]})
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for name, root in roots:
            if not root.is_dir():
                continue
            paths = own_files(root) if outputs else filter(_is_record, os.listdir(root))
            for path in paths:
                try:
                    info = archive.gettarinfo(root / path, f"{name}/{path}")
                    if info and info.issym():
                        archive.addfile(info)
                    elif info and (info.isfile() or info.islnk()):
                        with (root / path).open("rb") as file:
                            info.type, info.size = tarfile.REGTYPE, os.fstat(file.fileno()).st_size
                            archive.addfile(info, file)
                except FileNotFoundError:
                    continue  # a running trial has replaced its checkpoint


def _is_record(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in RECORDS)
