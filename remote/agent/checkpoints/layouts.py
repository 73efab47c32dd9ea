"""What names say about checkpoints: which files are ones, which belong together, which is newest.

No I/O. Paths are relative to the trial's folder.
"""

from __future__ import annotations

import re
import zlib
from pathlib import PurePosixPath
from typing import Collection, Iterable, NamedTuple

CHECKPOINT_DIR = "checkpoints"
ROTATION = 10  # lower bare numbers may be slots that are saved over in turn
MAX_FAMILIES = 50  # a script that writes thousands of tensors to files must not slow its trial

_WEIGHTS = re.compile(
    r"\.(pth?|ckpt|safetensors|keras|h5|hdf5|distcp|pdparams|pth?\.tar)$|model[^/]*\.bin$", re.I
)
_SERIALIZED = re.compile(r"\.(pkl|pickle|joblib|npz|msgpack)$", re.I)
_NEVER = re.compile(
    r"\.(log|out|err|txt|md|[ct]sv|jsonl|ya?ml|toml|ini|cfg|py[ci]?|ipynb|sh|html|lock|pid|png"
    r"|jpe?g|gif|svg|pdf|mp[34]|wav|npy|arrow|parquet|index|meta)$|tfevents|\d-of-\d",
    re.I,
)
_DRAFT = re.compile(
    r"^\.|^tmp[-_]checkpoint|\.tmp\b|[._-](te?mp|part|partial|incomplete)(\.\w+)?$|~$", re.I
)
_NOT_SEARCHED = {"data", "dataset", "datasets", "cache", "wandb", "__pycache__", "site-packages"}
_CALLED_ONE = re.compile(r"checkpoint|ckpt|snapshot", re.I)
_LIKE_ONE = re.compile(r"(?<![a-z])(state|step|epoch|iter|last|latest|resume)", re.I)
_NUMBERED_FOLDER = re.compile(r"(checkpoint|ckpt)[-_=]?\d+|.*\.ckpt", re.I)
_COUNTED_FOLDER = re.compile(
    r"\D*(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+([-_]step\D?\d+)?", re.I
)
_COMPANION = re.compile(r"optim|sched|scaler|rng|random_state|training_args", re.I)
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep)[-_=]?(\d+)", re.I)
_STEP = re.compile(r"(?<![a-z])(?:step|iter(?:ation)?|update)[-_=]?(\d+)", re.I)
_COUNTER = re.compile(f"{_EPOCH.pattern}|{_STEP.pattern}", re.I)
# These change along a series too: scores, and the folders that each start of a program makes.
_INCIDENTAL = re.compile(
    r"(?<==)(-?inf|nan)|((?<==)-)?\d+\.\d+(e-?\d+)?|(?<=version_)\d+|\d{4}-\d\d-\d\d|\d\d-\d\d-\d\d"
)
# These tell parallel series apart, and say nothing of age.
_PLAIN = re.compile(r"((?<![a-z])(?:fold|rank|seed|shard|split|member|stage)[-_=]?\d+)|(\d+)", re.I)
_REVISION = re.compile(r"-v\d+(?=\.\w+$)")  # Lightning's last-v1.ckpt


class Checkpoint(NamedTuple):
    path: str
    is_folder: bool
    files: tuple[tuple[str, int, int], ...]  # each one's name within it, size and time of change
    inode: int = 0

    @property
    def stamp(self) -> str:
        """Changes with every save, and is the same for a copy."""
        coarse = [(name, size, changed // 1000) for name, size, changed in self.files]
        text = ascii((self.path, coarse)).encode()
        return f"{zlib.crc32(text):08x}{zlib.crc32(text[::-1]):08x}"  # hashlib would load OpenSSL

    @property
    def saved_at(self) -> float:
        return max((changed for _, _, changed in self.files), default=0) / 1e9

    @property
    def size(self) -> int:
        return sum(size for _, size, _ in self.files)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    @property
    def names(self) -> set[str]:
        return {name for name, _, _ in self.files}


def is_draft(name: str) -> bool:
    return bool(_DRAFT.search(name))


def is_searched(name: str) -> bool:
    return not is_draft(name) and name.lower() not in _NOT_SEARCHED


def is_checkpoint_file(path: str) -> bool | None:
    """None if only its first bytes can tell: `torch.save` takes any name."""
    name = path.rpartition("/")[2]
    if is_draft(name) or _NEVER.search(name):
        return False
    is_in_place = path.startswith(CHECKPOINT_DIR + "/")
    if _WEIGHTS.search(name) or (_CALLED_ONE.search(name) and "index" not in name):
        return True
    if _SERIALIZED.search(name):
        return is_in_place or bool(_LIKE_ONE.search(name))
    if is_in_place and _LIKE_ONE.match(name):
        return True
    return False if name.endswith(".json") else None


def is_checkpoint_folder(name: str, contents: Collection[str]) -> bool:
    if _NUMBERED_FOLDER.fullmatch(name):
        return True
    if name == "work" or any(_NUMBERED_FOLDER.fullmatch(inner) for inner in contents):
        return False
    if {"random_states_0.pkl", ".metadata"} & set(contents):  # Accelerate; torch.distributed
        return True
    if {"trainer_state.json", "optimizer.pt"} <= set(contents):
        return True
    has_weights = any(_WEIGHTS.search(inner) or _SERIALIZED.search(inner) for inner in contents)
    # One that is named for a setting, such as `warmup_step500`, holds a series of its own.
    weights = [inner for inner in contents if _WEIGHTS.search(inner) and not _NEVER.search(inner)]
    has_series = any(position_of(inner) or _CALLED_ONE.search(inner) for inner in weights)
    return has_weights and not has_series and bool(_COUNTED_FOLDER.fullmatch(name))


def matches(path: str, pattern: str) -> bool:
    """The user's pattern names the end of the path."""
    return PurePosixPath(path).match(pattern)


def is_part_of_one(path: str, pattern: str = "") -> bool:
    """Whether a file that is being written may be, or lie in, a checkpoint."""
    parts = path.split("/")
    leading = ["/".join(parts[: n + 1]) for n in range(len(parts))]
    if pattern:
        return any(matches(part, pattern) for part in leading)
    if not all(map(is_searched, parts[:-1])) or _NEVER.search(path):
        return False
    in_folder = any(_NUMBERED_FOLDER.fullmatch(part) for part in parts[:-1])
    return in_folder or path.endswith(".tar") or bool(is_checkpoint_file(path))


def family_of(path: str) -> str:
    """Without the numbers that change along a series. Any other, as in `stage2`, sets one apart."""
    path = _INCIDENTAL.sub("#", _REVISION.sub("", path))
    folder, _, name = _COUNTER.sub("#", path).rpartition("/")
    if not _COUNTER.search(path.rpartition("/")[2]):
        name = _PLAIN.sub(lambda match: match.group(1) or "#", name)
    return f"{folder}/{name}"


def position_of(path: str) -> tuple[int, ...]:
    """How far training had come, for comparison within a family. Empty if the name hides it."""
    counters = [found[-1] for found in (_EPOCH.findall(path), _STEP.findall(path)) if found]
    name = _INCIDENTAL.sub("", _WEIGHTS.sub("", _REVISION.sub("", path.rpartition("/")[2])))
    plain = [] if _COUNTER.search(name) else [number for _, number in _PLAIN.findall(name)]
    return tuple(int(number) for number in counters + plain if number)


def families(checkpoints: Iterable[Checkpoint]) -> list[list[Checkpoint]]:
    """Each with its newest member first."""
    by_name: dict[str, list[Checkpoint]] = {}
    for checkpoint in sorted(checkpoints, key=_age, reverse=True):
        by_name.setdefault(family_of(checkpoint.path), []).append(checkpoint)
    for family in by_name.values():
        numbers = [number for member in family for number in position_of(member.path)]
        if max(numbers, default=0) < ROTATION and not _COUNTER.search(family[0].path):
            family.sort(key=lambda member: -member.saved_at)
    likeliest = sorted(by_name.values(), key=lambda f: standing(f[0], False), reverse=True)
    return likeliest[:MAX_FAMILIES]


def is_companion(checkpoint: Checkpoint) -> bool:
    """Saved beside the weights, and never what a script is told to resume from."""
    name = checkpoint.name
    is_more = _CALLED_ONE.search(name) or "model" in name.lower()
    return not checkpoint.is_folder and bool(_COMPANION.search(name)) and not is_more


def standing(checkpoint: Checkpoint, has_optimizer: bool) -> tuple[int, float]:
    """Between families: one that can continue training beats a later export of the weights."""
    path = checkpoint.path
    if is_companion(checkpoint):
        tier = 0
    elif checkpoint.is_folder or has_optimizer:
        tier = 4
    elif "best" in checkpoint.name.lower():
        tier = 1
    else:
        tier = 3 if _CALLED_ONE.search(path) or _LIKE_ONE.search(checkpoint.name) else 2
    return tier, checkpoint.saved_at


def may_be_overwritten(family: list[Checkpoint]) -> bool:
    """Nothing shows that the next save will take another name."""
    newest = family[0]
    is_numbered = newest.is_folder and position_of(newest.name)
    return not (is_numbered or len({position_of(member.path) for member in family}) > 1)


def surplus(family: list[Checkpoint], keep: int, spared: Collection[str]) -> list[Checkpoint]:
    """What `keep_checkpoints` deletes of a series whose first member is complete."""
    kept_since = min(member.saved_at for member in family[:keep])
    old = [member for member in family[keep:] if member.saved_at <= kept_since]
    return [c for c in old if c.name not in spared and "best" not in c.path.lower()]


def _age(checkpoint: Checkpoint) -> tuple[tuple[int, ...], float]:
    return position_of(checkpoint.path), checkpoint.saved_at
