"""Which older checkpoints a script may load at its end, as its best."""

from __future__ import annotations

import contextlib
import os
import re
from typing import Iterable, Iterator

from ..files import read_bytes
from . import layouts
from .directory import CheckpointDirectory
from .integrity import description
from .layouts import Checkpoint

NOTE_BYTES = 1 << 16

_SCORE = re.compile(r"([a-z][a-z_@]*\d?[-_=]|[a-z]*)((?<==)-)?(\d+\.\d+(?:e-?\d+)?)", re.I)
_LOWER_IS_BETTER = re.compile(r"loss|err|ppl|perpl|mse|mae|[wc]er(?![a-z])|fid|nll", re.I)
_HIGHER_IS_BETTER = re.compile(r"acc|auc|f1|iou|dice|map|bleu|psnr|ssim|reward|return", re.I)
_COUNTER = rb"(epoch|step|iter[a-z]*)"
_AS_TEXT = rb"[\"']?\s*[:= ]\s*(\d+)"
_BEST_AS_TEXT = re.compile(rb"best\w{0,12}?" + _COUNTER + _AS_TEXT)
# A key, its entry in the pickle's memo, and an integer of one, two or four bytes.
_BEST_PICKLED = re.compile(
    rb"best\w{0,12}?" + _COUNTER + rb"(?:q.|r.{4}|\x94)?(?:K(.)|M(..)|J(.{4}))", re.S
)


def candidates(
    directory: CheckpointDirectory, texts: list[bytes], family: list[Checkpoint]
) -> list[Checkpoint]:
    """Those of a series that a link, a note or a score points to, or `texts`, of newer saves."""
    notes = list(_notes(directory))
    linked = {part for link in directory.links for part in os.path.realpath(link).split("/")}
    counts = {count for text in texts for count in counts_in(text)}
    counts |= {count for note in notes for count in counts_in(note, is_on_the_best=True)}
    scored = best_scored([member.name for member in family])
    # Lightning's `save_weights_only` leaves out what its callbacks know.
    own = description(directory.root, family[0]) if not scored else b""
    if b"pytorch-lightning_version" in own and b"callbacks" not in own:
        return family
    return [
        member
        for member in family
        if member.name in linked | scored
        or counts.intersection(layouts.series_of(member.path)[1])
        or _is_named(member.name, texts + notes)
    ]


def best_scored(names: list[str]) -> set[str]:
    """By the scores in them. Where its word does not say which way one improves, both ends."""
    scores: dict[tuple[int, str], dict[str, float]] = {}
    for name in names:
        for place, (word, sign, number) in enumerate(_SCORE.findall(name)):
            scores.setdefault((place, word), {})[name] = float(sign + number)
    best: set[str] = set()
    for (_, word), values in scores.items():
        low, high = min(values.values()), max(values.values())
        ends = [low] * bool(_LOWER_IS_BETTER.search(word))
        ends += [high] * bool(_HIGHER_IS_BETTER.search(word))
        ends = ends or [low, high] * (low < high)  # or it is a setting
        best |= {name for name, value in values.items() if value in ends}
    return best


def counts_in(text: bytes, is_on_the_best: bool = False) -> set[int]:
    """Such as a `best_epoch`. A script may count epochs from 0, and its files from 1."""
    as_text = re.compile(_COUNTER + _AS_TEXT) if is_on_the_best else _BEST_AS_TEXT
    found = [(word, int(digits)) for word, digits in as_text.findall(text)]
    for word, *packed in _BEST_PICKLED.findall(text):
        found.append((word, int.from_bytes(b"".join(packed), "little")))
    return {count + more for word, count in found for more in range(1 + (word == b"epoch"))}


def _notes(directory: CheckpointDirectory) -> Iterator[bytes]:
    """Each after its name, since `best_epoch.txt` holds only the number."""
    for path in directory.notes_on_the_best:
        with contextlib.suppress(OSError):
            stem = os.path.splitext(os.path.basename(path))[0]
            yield os.fsencode(stem) + b" " + read_bytes(directory.root / path, NOTE_BYTES)


def _is_named(name: str, texts: Iterable[bytes]) -> bool:
    pattern = re.compile(re.escape(os.fsencode(name)) + rb"(?!\d)")
    return any(map(pattern.search, texts))
