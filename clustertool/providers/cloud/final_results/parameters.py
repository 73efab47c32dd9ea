"""Write and read final results in the secret store, where no worker is allowed to."""

from __future__ import annotations

import tempfile
import time
from collections.abc import Collection
from pathlib import Path

import msgspec
from msgspec import Struct

from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.final_results.packing import editions
from clustertool.providers.cloud.secret_store import RESULTS, SecretStore
from clustertool.results.final import FinalResults
from clustertool.store import replica
from clustertool.store.final import opened_final
from clustertool.supervisor.offline import cancel_the_rest
from clustertool.util.waiting import rounds

FORMAT = 1
HEAD = f"{RESULTS}head"
THROTTLED_S = 15
WRITES_PER_S = 2.5  # SSM allows an account 3, and the ledger needs some


class _Head(Struct, frozen=True):
    """Written after the parts that it names."""

    format: int
    generation: int  # of its master. Any later master makes it void.
    first: int
    parts: int


def save(
    store: Path, place: SecretStore, generation: int, secrets: Collection[str], limit_s: float
) -> None:
    """On the master, once the other instances are ending. The caller waits for `limit_s`."""
    first, end = 0, time.monotonic() + limit_s

    def room() -> int:
        return int((end - time.monotonic()) * WRITES_PER_S) - 1  # and the head

    for parts in editions(_final_results(store), secrets, room):
        for number, part in enumerate(parts, first):
            _put(place, f"{RESULTS}{number}", part)
        head = _Head(FORMAT, generation, first, len(parts))
        _put(place, HEAD, msgspec.json.encode(head).decode())
        first += len(parts)


def load(place: SecretStore, generation: int) -> str | None:
    """What that master has left, for `unpack`."""
    try:
        head = msgspec.json.decode(place.text(HEAD) or "", type=_Head)
    except msgspec.DecodeError:
        return None
    if (head.format, head.generation) != (FORMAT, generation):
        return None
    texts = place.texts(RESULTS)
    return "".join(texts.get(f"{RESULTS}{head.first + n}", "") for n in range(head.parts))


def _final_results(path: Path) -> FinalResults:
    with opened_final(path) as store:
        if not store.unfinished():
            return store.take_final_results()
    # Trials that were slow to stop go with their machines. Only the supervisor writes the store.
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        replica.copy_whole(path, Path(folder, path.name))
        with opened_final(Path(folder, path.name)) as store:
            cancel_the_rest(store)
            return store.take_final_results()


def _put(place: SecretStore, name: str, text: str) -> None:
    for _ in rounds(THROTTLED_S, longest_pause_s=1):
        try:
            return place.write_text(name, text)
        except CloudError as error:
            if not error.may_pass:
                raise
    return place.write_text(name, text)
