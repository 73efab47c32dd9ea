"""Describe a repository, so that a node can build a `.git` that answers as the user's does.

A description has the commit, the names and hashes of its files, and the committed version of each
shipped file that differs. It has no earlier commit, and nothing from a file that stays home.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
from collections.abc import Collection, Iterable
from pathlib import Path

import msgspec

from clustertool.config.notify import file_without_addresses
from clustertool.nodes.ship.file_kinds import holds_a_secret, is_named_like_a_secret, is_source
from clustertool.nodes.ship.git import GitError, git, git_bytes, git_if_it_can, split_nuls
from clustertool.nodes.ship.gitignore import is_ignored_in
from clustertool.nodes.ship.workdir import Entry, repositories_in

DESCRIPTION = ".git/clustertool.json"
MAX_OLD_FILE_BYTES = 1 << 20
MAX_OLD_BYTES = 16 << 20
SUBMODULE = 0o160000
_SETTINGS = r"^(remote\..*\.url|core\.(autocrlf|eol|filemode|excludesfile))$"
# The last is how setuptools-scm asks.
_DESCRIBING = ((), ("--tags",), ("--tags", "--match", "*[0-9]*"))

_Indexed = tuple[str, int, str, int, str]  # path, mode, object, stage; clean, changed or intended
_Tag = tuple[str, str, int, int]  # name, commit, commits since; when it was annotated, if it was


class RepositoryDescription(msgspec.Struct):
    algorithm: str
    files: dict[str, str]  # by their paths in `.git`
    index: list[_Indexed]
    head: str = ""
    tree: str = ""  # of the shipped folder, which stands for the commit's
    refs: dict[str, str] = {}
    tags: list[_Tag] = []
    objects: list[tuple[str, bytes]] = []
    withheld: list[str] = []  # objects of the commit's files that the node cannot make


def descriptions(root: Path, entries: list[Entry]) -> dict[str, bytes]:
    """By the path at which each is shipped. There is none where git fails by hand too."""
    found = {}
    for top in repositories_in(root, entries):
        shipped = {entry.path[len(top) :] for entry in entries if entry.path.startswith(top)}
        with contextlib.suppress(GitError):
            found[top + DESCRIPTION] = _encode(_describe(root / top, shipped))
    return found


def without_credentials(url: str) -> str:
    """Empty for a command. A user's name stays only for SSH: elsewhere it may be a token."""
    if re.match(r"\w+::", url):
        return ""
    scheme, separator, rest = url.partition("://") if "://" in url else ("", "", url)
    if not scheme and not re.match(r"[^/]*:", url):
        return url  # a path
    user, _, place = rest.rpartition("@")
    is_ssh = not scheme or "ssh" in scheme
    user = user.partition(":")[0] * is_ssh
    return f"{scheme}{separator}{user}{'@' * bool(user)}{re.split(r'[?#]', place)[0]}"


def _describe(folder: Path, shipped: set[str]) -> RepositoryDescription:
    place = git(
        folder, "rev-parse", "--show-object-format", "--git-path", "info/exclude", "--show-prefix"
    )
    algorithm, excludes, prefix = place.split("\n")[:3]
    algorithm = algorithm if algorithm == "sha256" else "sha1"  # an old git repeats the flag
    branch = git_if_it_can(folder, "symbolic-ref", "-q", "HEAD")
    head, _, short = git_if_it_can(folder, "rev-parse", "HEAD", "--short", "HEAD").partition("\n")
    listed = split_nuls(git_if_it_can(folder, "config", "-z", "--get-regexp", _SETTINGS))
    settings = dict(setting.partition("\n")[::2] for setting in listed)
    ignored = _ignored(folder, shipped, [folder / excludes, _global_excludes(settings)], prefix)
    files = {
        "HEAD": f"ref: {branch}\n" if branch else f"{head}\n",
        "config": _config(algorithm, len(short) or 7, settings),
        "info/exclude": "".join(f"{line}\n" for line in ignored),
    }
    index = _index(folder, prefix, shipped)
    described = RepositoryDescription(
        algorithm, files, index, head, refs={branch: head} if branch and head else {}
    )
    committed = _add_commit(described, folder, prefix) if head else {}
    described.tags = _tags(folder, head) if head else []
    _add_old_versions(described, folder, committed, shipped)
    return described


def _index(folder: Path, prefix: str, shipped: set[str]) -> list[_Indexed]:
    """A file that stays home passes for unchanged, or `git diff` would say that it was deleted."""
    status = ("status", "--porcelain", "-z", "-uno", "--no-renames", "--ignore-submodules=all")
    changes = {
        row[3 + len(prefix) :]: row[1] for row in split_nuls(git(folder, *status, "--", "."))
    }
    index = []
    for row in split_nuls(git(folder, "ls-files", "-z", "--stage")):
        facts, _, path = row.partition("\t")
        mode, name, stage = facts.split()
        change = changes.get(path, " ")
        is_changed = change != " " and (path in shipped or change == "D")
        state = "intended" if change == "A" and stage == "0" else "changed"
        index.append((path, int(mode, 8), name, int(stage), state if is_changed else "clean"))
    return index


def _add_commit(described: RepositoryDescription, folder: Path, prefix: str) -> dict[str, str]:
    """Only the trees of the shipped folder. Returns the objects of its files, by path."""
    tree = git_if_it_can(folder, "rev-parse", "-q", "--verify", f"{described.head}:{prefix}")
    described.tree = tree or git(folder, "hash-object", "-t", "tree", "--stdin").strip()
    trees = [described.tree]
    files: dict[str, str] = {}
    for row in split_nuls(git(folder, "ls-tree", "-r", "-t", "-z", "--full-tree", described.tree)):
        facts, _, path = row.partition("\t")
        _, kind, name = facts.split()
        trees += [name] * (kind == "tree")
        files |= {path: name} if kind == "blob" else {}
    described.objects += _read(folder, [described.head, *trees]).values()
    return files


def _add_old_versions(
    described: RepositoryDescription, folder: Path, committed: dict[str, str], shipped: set[str]
) -> None:
    """What `git diff` compares with. That of a deleted file is sent only if it is source."""
    clean = {(path, name) for path, _, name, _, state in described.index if state == "clean"}
    indexed = {(path, name) for path, mode, name, _, _ in described.index if mode != SUBMODULE}
    old = sorted((indexed | set(committed.items())) - clean)

    def may_ship(path: str) -> bool:
        if path in shipped:
            return True
        is_deleted = is_source(path) and not os.path.lexists(folder / path)
        return is_deleted and not is_ignored_in(folder, path)

    paths = {
        name: path for path, name in old if may_ship(path) and not is_named_like_a_secret(path)
    }
    blobs = _read(folder, _small_ones(folder, paths))
    sent = {name: blob for name, blob in blobs.items() if not _is_secret(paths[name], blob[1])}
    described.objects += sent.values()
    described.withheld = sorted({name for _, name in old} - sent.keys())


def _is_secret(path: str, content: bytes) -> bool:
    return holds_a_secret(path, content) or file_without_addresses(content) != content


def _small_ones(folder: Path, names: Collection[str]) -> list[str]:
    rows = git_bytes(folder, "cat-file", "--batch-check", given=_lines(names)) if names else b""
    found = [row.split() for row in rows.decode().splitlines() if not row.endswith("missing")]
    small, room = [], MAX_OLD_BYTES
    for size, name in sorted((int(size), name) for name, _, size in found):
        room -= size
        small += [name] * (size <= MAX_OLD_FILE_BYTES and room >= 0)
    return small


def _read(folder: Path, names: Collection[str]) -> dict[str, tuple[str, bytes]]:
    reading = ("--no-replace-objects", "cat-file", "--batch")
    data = git_bytes(folder, *reading, given=_lines(names)) if names else b""
    objects, start = {}, 0
    while start < len(data):
        body = data.index(b"\n", start) + 1
        name, *facts = data[start:body].decode().split()
        if len(facts) != 2:
            raise GitError(f"{name} is missing")
        objects[name] = (facts[0], data[body : body + int(facts[1])])
        start = body + int(facts[1]) + 1
    return objects


def _tags(folder: Path, head: str) -> list[_Tag]:
    """Those of the commit, and those that `git describe` starts from."""
    columns = "--format=%(refname:lstrip=2) %(objectname) %(*objectname) %(taggerdate:unix)"
    rows = [
        row.split(" ") for row in git(folder, "for-each-ref", columns, "refs/tags").splitlines()
    ]
    tags = {
        name: (peeled or own, int(when or 1) * bool(peeled)) for name, own, peeled, when in rows
    }
    distances = {head: 0}
    for options in _DESCRIBING if tags else ():
        found = re.fullmatch(
            r"(.+)-(\d+)-g\w+", git_if_it_can(folder, "describe", "--long", *options)
        )
        if found and found[1] in tags:
            distances.setdefault(tags[found[1]][0], int(found[2]))
    return [(name, to, distances[to], when) for name, (to, when) in tags.items() if to in distances]


def _config(algorithm: str, abbreviation: int, settings: dict[str, str]) -> str:
    """A copy has another inode than the file that the index describes, and `gc` has no business."""
    core = {"repositoryformatversion": str(int(algorithm != "sha1")), "abbrev": str(abbreviation)}
    core |= {"bare": "false", "checkStat": "minimal", "trustctime": "false"}
    sections = {"core": core, "gc": {"auto": "0"}}
    if algorithm != "sha1":
        sections["extensions"] = {"objectformat": algorithm}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        if section == "core" and name != "excludesfile":
            core[name] = _quoted(value or "true")
        elif section == "remote" and (url := without_credentials(value)):
            remote = name.removesuffix(".url")
            fetch = _quoted(f"+refs/heads/*:refs/remotes/{remote}/*")
            sections[f"remote {_quoted(remote)}"] = {"url": _quoted(url), "fetch": fetch}
    return "".join(
        f"[{section}]\n" + "".join(f"\t{key} = {value}\n" for key, value in values.items())
        for section, values in sections.items()
    )


def _global_excludes(settings: dict[str, str]) -> Path:
    default = f"{os.environ.get('XDG_CONFIG_HOME') or '~/.config'}/git/ignore"
    return Path(os.path.expanduser(settings.get("core.excludesfile", default)))


def _ignored(folder: Path, shipped: set[str], files: list[Path], prefix: str) -> list[str]:
    """The rules of ignore files that are not shipped, so that `git status` is as quiet as here."""
    lines = []
    for file in [*files, *(above / ".gitignore" for above in folder.parents[: prefix.count("/")])]:
        with contextlib.suppress(OSError):
            lines += file.read_text("utf-8-sig", "replace").splitlines()
    anywhere = [line for line in lines if re.fullmatch(r"[^#!/][^/]*/?", line)]
    others = git(folder, "ls-files", "-z", "-o", "-i", "--exclude-standard", "--directory")
    paths = (path for path in split_nuls(others) if path.rstrip("/") in shipped)
    return anywhere + [re.sub(r"([][*?\\ ])", r"\\\1", f"/{path}") for path in paths]


def _quoted(text: str) -> str:
    return '"' + re.sub(r'(["\\])', r"\\\1", text).replace("\n", "\\n") + '"'


def _lines(names: Iterable[str]) -> bytes:
    return "".join(f"{name}\n" for name in names).encode()


def _encode(described: RepositoryDescription) -> bytes:
    """Not by msgspec, which refuses the name of a file that is not UTF-8."""
    return json.dumps(msgspec.to_builtins(described), separators=(",", ":")).encode()
