"""Read the nodes' traffic meters (remote/shell/meter.sh), and give each its share of the budget."""

from __future__ import annotations

import contextlib
import logging
import math
import queue
import shlex
import threading
import time
from collections.abc import Callable, Collection, Iterator

from msgspec import Struct
from msgspec.structs import astuple

from clustertool.errors import NodeError, UnreachableError
from clustertool.model.ssh_target import Target
from clustertool.nodes.scripts import run_script, script
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master.budget.spend import POWER_OFF_S
from clustertool.providers.cloud.master.budget.traffic import Reading, Volume
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.ssh.link import Link
from clustertool.ssh.pool import Pool

READ_EVERY_S = 5.0
READINGS_A_SECOND = 20  # so a large cluster is read less often
SILENT_READINGS = 6  # that a node misses before it keeps to its share by itself
LONGEST_PAUSE_S = 10.0
NAMED_FAILURES, CAUSE_CHARACTERS = 3, 200  # the ledger has little room

log = logging.getLogger(__name__)


class Share(Struct, frozen=True):
    """A node without a supervisor powers off when its traffic and its hours reach `limit_usd`."""

    limit_usd: float  # all its traffic so far included
    usd_per_hour: float
    is_strict: bool = False  # with a supervisor too


def interval_s(nodes: int) -> float:
    return max(READ_EVERY_S, nodes / READINGS_A_SECOND)


def orders_for(
    machine: CloudInstance,
    live: Collection[CloudInstance],
    spec: ClusterSpec,
    share: Share | None,
    recorded: Volume | None = None,
) -> dict[str, object]:
    """What is None stays as the node last heard it."""
    orders: dict[str, object] = {
        "source": spec.exports.get(machine.zone, "") if spec.file_system else "",
        "master": next((other.private for other in live if not other.rank), ""),
        "far": ",".join(other.private for other in live if other.zone != machine.zone),
        "prices": ",".join(map(str, spec.tariff.for_traffic())),
        "power_off_s": POWER_OFF_S,
    }
    if share:
        orders |= {
            "limit_usd": "" if share.limit_usd == math.inf else share.limit_usd,
            "usd_per_hour": share.usd_per_hour,
            "silence_s": 0 if share.is_strict else round(SILENT_READINGS * interval_s(len(live))),
        }
    return orders | ({"recorded": " ".join(map(str, astuple(recorded)))} if recorded else {})


def read_meter(link: Link, orders: dict[str, object], install: bool) -> Reading:
    service = ["meter_service.sh"] * install
    text = script("system.sh", *service, program=script("meter.sh") if install else "")
    words = shlex.join(f"{name}={value}" for name, value in orders.items())
    text += f"as_root /usr/local/sbin/clustertool-meter {words}"
    return parse_reading(run_script(link, text, "read its traffic meter", 30))


def parse_reading(text: str) -> Reading:
    rows = {words[0]: words[1:] for words in map(str.split, text.splitlines()) if words}
    try:
        total, recorded = ([*map(int, rows[name])] for name in ("total", "recorded"))
    except (KeyError, ValueError):
        raise NodeError(f"its traffic meter said: {text[:200]}") from None
    return Reading(Volume(*total), Volume(*recorded) if recorded else None)


def _brief(problem: str) -> str:
    """SSM refuses a value that holds {{ }}."""
    return problem.partition("\n")[0].replace("{", "(")[:CAUSE_CHARACTERS]


class Meters:
    """Each reading has a thread, so that a node that does not answer holds up no other."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._readings: queue.SimpleQueue[tuple[str, Reading]] = queue.SimpleQueue()
        self._installed: set[str] = set()
        self._asked_at: dict[str, float] = {}
        self._problems: dict[str, str] = {}
        self._under_way: set[str] = set()
        self._changed = threading.Condition()
        self._paused_until = 0.0

    def ask(
        self, targets: dict[str, Target], orders: Callable[[str], dict[str, object]], every_s: float
    ) -> None:
        """Those that are due, of these instances."""
        now = time.monotonic()
        with self._changed:
            for key in targets.keys() - self._under_way if now >= self._paused_until else ():
                if now - self._asked_at.get(key, -math.inf) >= every_s:
                    work = (key, targets[key], orders(key))
                    self._asked_at[key] = now
                    self._under_way.add(key)
                    threading.Thread(target=self._read, args=work, daemon=True).start()

    def answers(self) -> list[tuple[str, Reading]]:
        return [self._readings.get() for _ in range(self._readings.qsize())]

    def failures(self, live: Collection[CloudInstance]) -> dict[str, str]:
        """By node, of the first few whose meter cannot be installed or read."""
        problems = self._problems.copy()
        failed = sorted((m for m in live if m.id in problems), key=lambda machine: machine.rank)
        return {m.name: _brief(problems[m.id]) for m in failed[:NAMED_FAILURES]}

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A reading is a command over SSH, and would pass for someone's use of the cluster."""
        with self._changed:
            self._paused_until = time.monotonic() + LONGEST_PAUSE_S
            self._changed.wait_for(lambda: not self._under_way, LONGEST_PAUSE_S / 2)
        try:
            yield
        finally:
            self._paused_until = 0

    def _read(self, key: str, target: Target, orders: dict[str, object]) -> None:
        try:
            reading = read_meter(self._pool.link(target), orders, key not in self._installed)
            self._readings.put((key, reading))
            self._installed.add(key)
            self._problems.pop(key, None)
        except UnreachableError:
            pass  # its totals wait for the next reading
        except NodeError as error:
            self._installed.discard(key)
            if self._problems.get(key) != str(error):
                self._problems[key] = str(error)
                log.warning("%s: %s", key, error)
        finally:
            with self._changed:
                self._under_way.discard(key)
                self._changed.notify_all()
