"""Read the nodes' traffic meters (remote/shell/meter.sh), and tell each how to count."""

from __future__ import annotations

import math
import shlex
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import astuple

from clustertool.errors import NodeError
from clustertool.nodes.scripts import run_script, script
from clustertool.providers.cloud.instance import CloudInstance
from clustertool.providers.cloud.master.budget.spend import POWER_OFF_S
from clustertool.providers.cloud.master.budget.traffic import Reading, Volume
from clustertool.providers.cloud.spec import ClusterSpec
from clustertool.ssh.link import Link

READ_EVERY_S = 5.0
READINGS_A_SECOND = 20  # so a large cluster is read less often
SILENT_READINGS = 6  # that a node misses before it keeps to its share by itself


class Share(Struct, frozen=True):
    """A node without a supervisor powers off when its traffic and its hours reach `limit_usd`."""

    limit_usd: float  # all its traffic so far included
    usd_per_hour: float
    is_strict: bool = False  # with a supervisor too


def interval_s(nodes: int) -> float:
    return max(READ_EVERY_S, nodes / READINGS_A_SECOND)


def settings_for(
    machine: CloudInstance,
    live: Collection[CloudInstance],
    spec: ClusterSpec,
    share: Share | None,
    recorded: Volume | None = None,
) -> dict[str, object]:
    """What is None stays as the node last heard it."""
    settings: dict[str, object] = {
        "source": spec.exports.get(machine.zone, "") if spec.file_system else "",
        "master": next((other.private for other in live if not other.rank), ""),
        "far": ",".join(other.private for other in live if other.zone != machine.zone),
        "prices": ",".join(map(str, spec.tariff.for_traffic())),
        "power_off_s": POWER_OFF_S,
    }
    if share:
        settings |= {
            "limit_usd": "" if share.limit_usd == math.inf else share.limit_usd,
            "usd_per_hour": share.usd_per_hour,
            "silence_s": 0 if share.is_strict else round(SILENT_READINGS * interval_s(len(live))),
        }
    return settings | ({"recorded": " ".join(map(str, astuple(recorded)))} if recorded else {})


def read_meter(link: Link, settings: dict[str, object], install: bool) -> Reading:
    service = ["meter_service.sh"] * install
    text = script("system.sh", *service, program=script("meter.sh") if install else "")
    words = shlex.join(f"{name}={value}" for name, value in settings.items())
    text += f"as_root /usr/local/sbin/clustertool-meter {words}"
    return parse_reading(run_script(link, text, "read its traffic meter", 30))


def parse_reading(text: str) -> Reading:
    rows = {words[0]: words[1:] for words in map(str.split, text.splitlines()) if words}
    try:
        total, recorded = ([*map(int, rows[name])] for name in ("total", "recorded"))
    except (KeyError, ValueError):
        raise NodeError(f"its traffic meter said: {text[:200]}") from None
    return Reading(Volume(*total), Volume(*recorded) if recorded else None)
