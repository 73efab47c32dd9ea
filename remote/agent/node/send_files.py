"""Send trials' files to the controller."""

from __future__ import annotations

import contextlib
import fnmatch
import os
import sys
import tarfile
from pathlib import Path
from typing import TYPE_CHECKING

from ..files import node_path, send_message
from ..scope import Scope
from ..trial_folder.contents import own_files
from ..trial_folder.own_links import own_links

if TYPE_CHECKING:
    from ..protocol import Pack

RECORDS = ("params.json", "result-*.json", "attempt-*.log", "metrics-*.jsonl", "stack-*.txt")


def pack(scope: Scope, request: Pack) -> None:
    """Say what is gone or unreadable, then write a tar stream of the rest, by trial."""
    outputs = request["outputs"]
    gone, problems = [], {}
    files: list[tuple[str, Path]] = []
    for name, folder in request["folders"]:
        root = node_path(folder)
        if not os.path.lexists(root):
            gone.append(name)
            continue
        try:
            paths = list(own_files(root) if outputs else filter(_is_record, os.listdir(root)))
        except OSError as error:
            problems[name], paths = str(error), []
        for link, own in own_links(root).items() if outputs else ():
            if not os.path.isdir(own):
                problems[name] = f"this node does not have {own}, where its {link} is"
        for path in paths:
            if (root / path).is_symlink() or os.access(root / path, os.R_OK):
                files.append((f"{name}/{path}", root / path))
            elif (root / path).exists():
                problems[name] = f"{root / path} cannot be read"
    send_message({"gone": gone, "problems": problems})
    with tarfile.open(fileobj=sys.stdout.buffer, mode="w|") as archive:
        for name, source in files:
            with contextlib.suppress(FileNotFoundError):  # a running trial has replaced it
                _add(archive, name, source)


def _add(archive: tarfile.TarFile, name: str, source: Path) -> None:
    info = archive.gettarinfo(source, name)
    if info and info.issym():
        archive.addfile(info)
    elif info and (info.isfile() or info.islnk()):
        with source.open("rb") as file:
            info.type, info.size = tarfile.REGTYPE, os.fstat(file.fileno()).st_size
            archive.addfile(info, file)


def _is_record(name: str) -> bool:
    return any(fnmatch.fnmatch(name, pattern) for pattern in RECORDS)
