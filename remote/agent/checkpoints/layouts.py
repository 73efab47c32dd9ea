"""What names say about checkpoints: which files are ones, which belong together, which is newest.

No I/O. Paths are relative to the trial's folder.
"""

from __future__ import annotations

import collections
import functools
import re
import zlib
from pathlib import PurePosixPath
from typing import Collection, Iterable, NamedTuple

CHECKPOINT_DIR = "checkpoints"
ROTATION = 10  # lower bare numbers may be slots that are saved over in turn
RANKS_S = 60.0  # between two ranks' files of one save
MAX_RANKS = 64  # a longer series counts epochs, and a move does not copy it all
TOP_TIER = 4  # of `resume_priority`: training can go on from it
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
_LIBRARYS_DRAFT = re.compile(r"\.orbax-checkpoint-tmp|\.tempstate\d+$|\d_temp(_[0-9a-f]{32})?$")
_OF_A_PREFIX = re.compile(r"\.(index|meta|data-\d{5}-of-(\d{5}))$")  # TensorFlow's files
_DEEPSPEEDS = re.compile(r"(mp_rank_\d+_|layer_.*)model_states\.pt$")
_ORBAX_ITEM = re.compile(r"default/checkpoint|[^/]+/_METADATA")
_SHARD = re.compile(r"\d+-of-\d+")
_PEER = re.compile(r"(?<![a-z])(rank|shard|part|worker)[-_=]?\d+|\d+-of-\d+", re.I)
_ARRAYS = re.compile(r"\.(pkl|pickle|joblib|np[yz]|msgpack|bin|state)$", re.I)
_NOTES = re.compile(r"\.(json|txt|ya?ml)$", re.I)
_ON_THE_BEST = re.compile(r"[^.]*best[^.]*(\.(json|txt|ya?ml))?", re.I)
_OF_THE_STATE = re.compile(r"meta|progress\.json|buffer|replay|checkpoint|ckpt", re.I)
_A_LOG = re.compile(r"log|metric|history|result|eval|pred|sample", re.I)
_ANY_CHECKPOINTS = re.compile(
    r"\.\w+$|\w+=[^/-]*|checkpoints?|ckpts?|snapshot|last|latest|final|model|state|[^a-z]", re.I
)
_MODEL = re.compile(
    r"model|net|weights|actor|critic|policy|coder|(?<![a-z])(gen\w*|disc\w*|[gd])(?![a-z])",
    re.I,
)
_NOT_SEARCHED = {"data", "dataset", "datasets", "cache", "wandb", "__pycache__", "site-packages"}
_CALLED_ONE = re.compile(r"checkpoint|ckpt|snapshot", re.I)
_LIKE_ONE = re.compile(r"(?<![a-z])(state|step|epoch|iter|last|latest|resume)", re.I)
_NUMBERED_FOLDER = re.compile(r"(checkpoint|ckpt)[-_=]?\d+|.*\.ckpt", re.I)
_COUNTED_FOLDER = re.compile(
    r"\D*(checkpoint|ckpt|step|epoch|iter)[-_=]?\d+([-_]step\D?\d+)?", re.I
)
_COMPANION = re.compile(r"optim|sched|scaler|rng|random_state|training_args", re.I)
_SHORT_COMPANION = re.compile(r"/opt([_-]([gd]|state|[a-z]*\d+))*\.\w+$|/opt(im\w*)?/\d+\.", re.I)
_EPOCH = re.compile(r"(?<![a-z])(?:epoch|ep)[-_=]?(\d+)", re.I)
_STEP = re.compile(r"(?<![a-z])(?:step|iter(?:ation)?|update)[-_=]?(\d+)", re.I)
_COUNTER = re.compile(f"{_EPOCH.pattern}|{_STEP.pattern}", re.I)
# These change along a series too: scores, and the folders that each start of a program makes.
_INCIDENTAL = re.compile(
    r"(?<==)(-?inf|nan)|((?<==)-)?\d+\.\d+(e-?\d+)?|(?<=version_)\d+|\d{4}-\d\d-\d\d|\d\d-\d\d-\d\d"
)
# These tell parallel series apart, and say nothing of age.
_PLAIN = re.compile(
    r"((?<![a-z])(?:fold|rank|seed|shard|part|worker|split|member|stage)[-_=]?\d+)|(\d+)", re.I
)
_REVISION = re.compile(r"-v\d+(?=\.\w+$)")  # Lightning's last-v1.ckpt


class Checkpoint(NamedTuple):
    path: str
    is_folder: bool
    # Each one's name, size and time of change. A name lies within a folder, or follows a prefix.
    files: tuple[tuple[str, int, int], ...]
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

    @property
    def is_prefix(self) -> bool:
        """TensorFlow's `ckpt-5` is no file, but the start of the names of several."""
        return not self.is_folder and self.names != {""}

    @property
    def endings(self) -> list[str]:
        """What follows `path` in each of the entries that it has in its parent folder."""
        return [""] if self.is_folder else sorted(self.names)


def is_draft(name: str) -> bool:
    return bool(_DRAFT.search(name)) or is_librarys_draft(name)


def is_librarys_draft(name: str) -> bool:
    return bool(_LIBRARYS_DRAFT.search(name))


def prefixes_in(names: Iterable[str]) -> dict[str, list[str]]:
    """The endings of each TensorFlow checkpoint among the names of one folder, by its prefix."""
    found: dict[str, list[str]] = {}
    for match in filter(None, map(_OF_A_PREFIX.search, names)):
        found.setdefault(match.string[: match.start()], []).append(match[0])
    return {prefix: ends for prefix, ends in found.items() if shards_due(ends)}


def shards_due(endings: Iterable[str]) -> int:
    matches = filter(None, map(_OF_A_PREFIX.fullmatch, endings))
    return max((int(match[2] or 0) for match in matches), default=0)


def is_older_orbaxs(name: str, files: Iterable[str]) -> bool:
    """Before it wrote a marker of its own, a step's folder had only those of its items."""
    return name.isdecimal() and any(map(_ORBAX_ITEM.fullmatch, files))


def is_deepspeeds(contents: Iterable[str]) -> bool:
    return any(_DEEPSPEEDS.search(name) and "/" not in name for name in contents)


def may_be_attached(path: str) -> bool | None:
    """Whether a file that is no checkpoint can be part of a save. None: if it lies beside one."""
    name = path.rpartition("/")[2]
    is_arrays = _ARRAYS.search(name) or _WEIGHTS.search(name)
    if not (is_arrays or _NOTES.search(name)) or is_draft(name):
        return False
    if _WEIGHTS.search(name) or _COMPANION.search(name) or name.endswith(".state"):
        return True
    if (_LIKE_ONE.search(name) or _OF_THE_STATE.search(name)) and not _A_LOG.search(name):
        return True
    return None if is_arrays else False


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
    if "_CHECKPOINT_METADATA" in contents or is_deepspeeds(contents):  # the first is Orbax's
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
    if ".data-" in parts[-1] and shards_due([path[path.rindex(".data-") :].split(".temp")[0]]):
        return True
    if pattern:
        return any(matches(part, pattern) for part in leading)
    if not all(map(is_searched, parts[:-1])) or _NEVER.search(path):
        return False
    in_folder = any(_NUMBERED_FOLDER.fullmatch(part) for part in parts[:-1])
    return in_folder or path.endswith(".tar") or bool(is_checkpoint_file(path))


@functools.lru_cache(maxsize=4096)
def family_of(path: str) -> str:
    """Without the numbers that change along a series. Any other, as in `stage2`, sets one apart."""
    path = _INCIDENTAL.sub("#", _REVISION.sub("", path))
    folder, _, name = _COUNTER.sub("#", path).rpartition("/")
    if not (_COUNTER.search(path.rpartition("/")[2]) or _SHARD.search(name)):
        name = _PLAIN.sub(lambda match: match.group(1) or "#", name)
    return f"{folder}/{name}"


@functools.lru_cache(maxsize=4096)
def position_of(path: str) -> tuple[int, ...]:
    """How far training had come, for comparison within a family. Empty if the name hides it."""
    counters = [found[-1] for found in (_EPOCH.findall(path), _STEP.findall(path)) if found]
    name = _INCIDENTAL.sub("", _WEIGHTS.sub("", _REVISION.sub("", path.rpartition("/")[2])))
    name = _SHARD.sub("", name)
    plain = [] if _COUNTER.search(name) else [number for _, number in _PLAIN.findall(name)]
    return tuple(int(number) for number in counters + plain if number)


def series_of(path: str) -> tuple[str, tuple[int, ...]]:
    """Its family and position, except that `200/model.pt` and `300/model.pt` follow each other.

    They are not one family, because the folders may as well be seeds, of which none is surplus.
    """
    above, _, parent = path.rpartition("/")[0].rpartition("/")
    if parent.isdecimal() and not position_of(path):
        return family_of(f"{above}/#/{path.rpartition('/')[2]}"), (int(parent),)
    return family_of(path), position_of(path)


@functools.lru_cache(maxsize=4096)
def subject_of(path: str) -> str:
    """What it is a checkpoint of: empty for `last.ckpt` and `epoch=3.ckpt`, `g` for `G_3.pt`."""
    peers = [match[0] for match in _PEER.finditer(path)]
    words = "".join(_ANY_CHECKPOINTS.sub("", part) for part in _COUNTER.sub("", path).split("/"))
    return " ".join([words.lower(), *peers])


def may_be_a_log(path: str) -> bool:
    return bool(re.search(r"\.(h5|hdf5|txt|json|ya?ml|npy|bin|pkl|pickle)$", path))


def has_peers(path: str) -> bool:
    return bool(_PEER.search(path))


def model_score(path: str) -> int:
    """Among the files of one save: 2 for the weights, 1 for their average, 0 for anything else."""
    name = "/".join(path.split("/")[-2:]) if re.search(r"/\d+\.\w+$", path) else path.split("/")[-1]
    return 1 if re.search(r"(?i)(?<![a-z])ema(?![a-z])", name) else 2 * bool(_MODEL.search(name))


def families(checkpoints: Iterable[Checkpoint]) -> list[list[Checkpoint]]:
    """Each with its newest member first."""
    by_name: dict[str, list[Checkpoint]] = {}
    for checkpoint in sorted(checkpoints, key=_age, reverse=True):
        by_name.setdefault(family_of(checkpoint.path), []).append(checkpoint)
    for family in by_name.values():
        numbers = [number for member in family for number in position_of(member.path)]
        if max(numbers, default=0) < ROTATION and not _COUNTER.search(family[0].path):
            family.sort(key=lambda member: -member.saved_at)
    likeliest = sorted(by_name.values(), key=lambda f: resume_priority(f[0], False), reverse=True)
    kinds = [_PEER.sub("", family_of(family[0].path)) for family in likeliest]
    # Companions rank last, and must not be lost for that. The ranks of one file count once.
    companions = [kind for kind, family in zip(kinds, likeliest) if is_companion(family[0])]
    wanted = {
        kind for some in (kinds, companions) for kind in [*dict.fromkeys(some)][:MAX_FAMILIES]
    }
    return [family for kind, family in zip(kinds, likeliest) if kind in wanted]


def is_companion(checkpoint: Checkpoint) -> bool:
    """Saved beside the weights, and never what a script is told to resume from."""
    name = checkpoint.name
    is_more = _CALLED_ONE.search(name) or "model" in name.lower()
    is_named = _COMPANION.search(name) or _SHORT_COMPANION.search(checkpoint.path)
    return not checkpoint.is_folder and bool(is_named) and not is_more


def is_optimizer(checkpoint: Checkpoint) -> bool:
    is_named = "optim" in checkpoint.name.lower() or _SHORT_COMPANION.search(checkpoint.path)
    return is_companion(checkpoint) and bool(is_named) and not _NOTES.search(checkpoint.name)


def resume_priority(checkpoint: Checkpoint, has_optimizer: bool) -> tuple[int, float]:
    """Between families: one that can continue training beats a later export of the weights."""
    path = checkpoint.path
    if is_companion(checkpoint):
        tier = 0
    elif checkpoint.is_folder or has_optimizer:
        tier = TOP_TIER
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


def saved_by_ranks(family: list[Checkpoint], ranks: int) -> set[str]:
    """The names whose number may be a rank: `ckpt_0.pt` and `ckpt_1.pt`, saved at once."""
    numbers = {(rank,) for rank in range(ranks)}
    low = [c for c in family if position_of(c.path) in numbers and not _COUNTER.search(c.path)]
    low.sort(key=lambda member: member.saved_at)
    pairs = (pair for pair in zip(low, low[1:]) if pair[1].saved_at - pair[0].saved_at < RANKS_S)
    return {member.name for pair in pairs for member in pair}


def may_be_shards(family: list[Checkpoint]) -> bool:
    """All of `model_0.pt` to `model_7.pt` may be of eight ranks."""
    positions = sorted(position_of(member.path) for member in family)
    is_full = len(family) <= MAX_RANKS and positions == [(rank,) for rank in range(len(family))]
    are_files = not (family[0].is_folder or family[0].is_prefix)
    return is_full and are_files and saved_by_ranks(family, len(family)) == {c.name for c in family}


def has_fewer_files(checkpoint: Checkpoint, earlier: Checkpoint | None = None) -> bool:
    return bool(earlier and checkpoint.is_folder and checkpoint.names < earlier.names)


def members_of_last_saves(family: list[Checkpoint], count: int) -> int:
    """In `ckpt_500_0.pt` and `ckpt_500_1.pt`, the last number may be a rank."""
    positions = [position_of(member.path) for member in family]
    ranks = {position[-1] for position in positions if position[1:]}
    if _COUNTER.search(family[0].path) or not ranks or ranks != set(range(len(ranks))):
        return count
    steps = collections.Counter(position[:-1] for position in positions)
    whole = [step for step, size in steps.items() if size == max(steps.values())][:count]
    return sum(position[:-1] >= min(whole) for position in positions)


def may_be_a_note_on_the_best(path: str) -> bool:
    return bool(_ON_THE_BEST.fullmatch(path.rpartition("/")[2]))


def to_prune(family: list[Checkpoint], keep: int, spared: Collection[str]) -> list[Checkpoint]:
    """What `keep_checkpoints` deletes of a series whose first member is complete."""
    kept_since = min(member.saved_at for member in family[:keep])
    old = [member for member in family[keep:] if member.saved_at <= kept_since]
    return [c for c in old if c.name not in spared and "best" not in c.path.lower()]


def _age(checkpoint: Checkpoint) -> tuple[tuple[int, ...], float]:
    return position_of(checkpoint.path), checkpoint.saved_at
