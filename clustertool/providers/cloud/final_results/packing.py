"""Final results as a few short texts, with no secret in them. No I/O."""

from __future__ import annotations

import base64
import collections
import functools
import json
import zlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

import msgspec
from msgspec.structs import replace

from clustertool.model.sweep_names import address_of
from clustertool.results.final import FinalResults, leaders_of, ranking_of, verdict_of
from clustertool.util.masking import masked, scrubbed

PART_CHARACTERS = 4096  # the most that SSM keeps for free
MAX_PARTS = 120
MOST_TRIALS = 30_000  # of one sweep. More never fit, and packing them would use up the time.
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


def editions(
    final: FinalResults, secrets: Collection[str], room: Callable[[], int]
) -> Iterator[list[str]]:
    """The parts of each. A long one follows a short one, which stands if time runs out.

    `room` tells how many parts there is still time to write.
    """
    records = [sweep.record for sweep in final.sweeps]
    rankings = [ranking_of(one, address_of(one.record.name, records)) for one in final.sweeps]
    verdicts = [verdict_of(ranking) for ranking in rankings]

    @functools.cache
    def with_best(count: int) -> list[str]:
        each = zip(final.sweeps, rankings, verdicts, strict=True)
        return pack(replace(final, sweeps=[leaders_of(*one, count) for one in each]), secrets)

    count, written = min(max([1, *map(len, rankings)]), MOST_TRIALS), 0
    is_long = count > FEW_TRIALS and sum(map(len, rankings)) > MANY_TRIALS
    if is_long and len(with_best(FEW_TRIALS)) <= min(MAX_PARTS, room()):
        yield with_best(written := FEW_TRIALS)
    while count > written:
        size, fit = len(with_best(count)), min(MAX_PARTS, room())
        if size <= fit or count == 1:  # the winners are worth a try however late it is
            yield with_best(count)
            return
        count = max(1, int(0.95 * count * fit / size))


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
        self._hidden_texts = collections.defaultdict[str, list[str]](list)  # by what is left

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
        if field == "setting":
            return {name: self._value(*member) for name, member in value.items()}
        return {name: self.hide(member, name) for name, member in value.items()}

    def _value(self, text: str, typed: Any) -> tuple[str, Any]:
        """Those that differ stay different, or their settings would count as repeats of one."""
        if (left := self._masked(text)) == text:
            return text, typed
        alike = self._hidden_texts[left]
        alike += [text] * (text not in alike)
        shown = f"{left} ({number + 1})" if (number := alike.index(text)) else left
        return shown, shown
