"""Final results as a few short texts, with no secret in them. No I/O."""

from __future__ import annotations

import base64
import functools
import json
import zlib
from collections.abc import Collection, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from clustertool.results.final import FinalResults, leaders_of, ranking_of, verdict_of
from clustertool.util.masking import masked, scrubbed

PART_CHARACTERS = 4096  # the most that SSM keeps for free
MAX_PARTS = 120  # at three writes a second, which an account may be held to, they take 40 s
FEW_TRIALS, MANY_TRIALS = 10, 300  # of each sweep, and of all
# These stay whole, though a secret such as a project's name may be a part of one.
_IDENTIFIERS = {
    *(
        "name",
        "family",
        "sweep",
        "trial",
        "key",
        "node",
        "nodes",
        "storage",
        "code",
        "earlier_code",
    ),
    *("state", "kind", "stage", "latest", "progress", "fingerprint"),
    *("metric", "series", "candidates", "reading", "repeat_over", "varying"),
}
_FROM_LOGS = {"tail", "log_tail", "cause", "reason", "error", "crashed", "doubted_crash"}


def editions(final: FinalResults, secrets: Collection[str]) -> Iterator[list[str]]:
    """The parts of each. A long one follows a short one, which stands if time runs out."""
    rankings = [ranking_of(sweep) for sweep in final.sweeps]
    verdicts = [verdict_of(ranking) for ranking in rankings]

    @functools.cache
    def with_best(count: int) -> list[str]:
        each = zip(final.sweeps, rankings, verdicts, strict=True)
        return pack(replace(final, sweeps=[leaders_of(*one, count) for one in each]), secrets)

    count = max(map(len, rankings), default=0)
    is_long = count > FEW_TRIALS and sum(map(len, rankings)) > MANY_TRIALS
    if is_long and len(with_best(FEW_TRIALS)) <= MAX_PARTS:
        yield with_best(FEW_TRIALS)
    while count > 1 and (size := len(with_best(count))) > MAX_PARTS:
        count = max(1, int(0.95 * count * MAX_PARTS / size))
    if len(with_best(count)) <= MAX_PARTS:
        yield with_best(count)


def pack(final: FinalResults, secrets: Collection[str]) -> list[str]:
    # The standard library's JSON, which keeps NaN. Base64, since SSM refuses {{ }}.
    plain = json.dumps(_Hider(secrets).hide(msgspec.to_builtins(final)), separators=(",", ":"))
    text = base64.b64encode(zlib.compress(plain.encode(), 9)).decode()
    return [text[at : at + PART_CHARACTERS] for at in range(0, len(text), PART_CHARACTERS)]


def unpack(text: str) -> FinalResults | None:
    """None if it is not whole, which the stream's own checksum tells."""
    try:
        return msgspec.convert(json.loads(zlib.decompress(base64.b64decode(text))), FinalResults)
    except (ValueError, zlib.error, msgspec.ValidationError):
        return None


class _Hider:
    def __init__(self, secrets: Collection[str]) -> None:
        self._masked = functools.cache(lambda text: masked(text, secrets))
        self._scrubbed = functools.cache(lambda text: scrubbed(text, secrets))

    def hide(self, value: Any, field: str = "") -> Any:
        if field in _IDENTIFIERS:
            return value
        if isinstance(value, str):
            return self._scrubbed(value) if field in _FROM_LOGS else self._masked(value)
        if isinstance(value, list | tuple):
            return [self.hide(member, field) for member in value]
        if not isinstance(value, dict):
            return value
        if field == "failures" and "latest" not in value:  # of hooks, by their commands
            return {self._scrubbed(hook): self._scrubbed(why) for hook, why in value.items()}
        own = field == "setting"  # its keys are the user's names, and not ours
        return {name: self.hide(member, "" if own else name) for name, member in value.items()}
