"""What the nodes' traffic costs, from the readings of their meters. No I/O, no clock."""

from __future__ import annotations

import collections
from collections.abc import Collection

from msgspec import Struct
from msgspec.structs import astuple, replace

GB = 2**30  # as AWS bills it
RECENT_S = 900.0  # long enough to hold a save of most trials
BURST_S = 60.0


class Tariff(Struct, frozen=True):
    """Dollars for a GB. The defaults are twice the US prices, for those that are not known."""

    efs_read: float = 0.06
    efs_written: float = 0.12
    between_zones: float = 0.02  # at each end
    out: float = 0.18
    efs_month: float = 0.60
    assumed: bool = True

    def for_traffic(self) -> tuple[float, float, float, float]:
        return self.efs_read, self.efs_written, self.between_zones, self.out


class Volume(Struct, frozen=True):
    """Bytes, as they are billed."""

    efs_read: int = 0
    efs_written: int = 0
    between_zones: int = 0
    out: int = 0

    def plus(self, other: Volume) -> Volume:
        return Volume(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    def since(self, earlier: Volume) -> Volume:
        """A node that lost power may have lost the last of its totals too."""
        return Volume(
            *(max(0, a - b) for a, b in zip(astuple(self), astuple(earlier), strict=True))
        )

    def efs_usd(self, tariff: Tariff) -> float:
        return (self.efs_read * tariff.efs_read + self.efs_written * tariff.efs_written) / GB

    def transfer_usd(self, tariff: Tariff) -> float:
        return (self.between_zones * tariff.between_zones + self.out * tariff.out) / GB

    def usd(self, tariff: Tariff) -> float:
        return self.efs_usd(tariff) + self.transfer_usd(tariff)


class Reading(Struct, frozen=True):
    total: Volume  # over the instance's life
    recorded: Volume | None = None  # how much of it a master has said is in the stored ledger


class Traffic(Struct, frozen=True):
    """Its part of the ledger."""

    volume: Volume = Volume()
    efs_usd: float = 0
    transfer_usd: float = 0
    unread_usd: float = 0  # since each meter's last reading, estimated by its rate
    usd_per_hour: float = 0  # over RECENT_S
    peak_usd_per_hour: float = 0  # if each node repeats its dearest BURST_S of that time
    meters: int = 0
    prices_assumed: bool = False

    @property
    def usd(self) -> float:
        return self.efs_usd + self.transfer_usd + self.unread_usd

    def ended(self) -> Traffic:
        """No meter is left to read, so the estimate stands."""
        return Traffic(
            self.volume,
            self.efs_usd + self.unread_usd,
            self.transfer_usd,
            prices_assumed=self.prices_assumed,
        )


class Meter:
    """What has been read of one node."""

    def __init__(self, total: Volume, now: float) -> None:
        self.total, self.read_at = total, now
        self.usd_per_hour = self.peak_usd_per_hour = 0.0
        self._recent = collections.deque[tuple[float, float]]()

    def move_to(self, total: Volume, usd: float, now: float) -> None:
        # What piled up during a long silence was no burst.
        parts = int(max(0, now - self.read_at) // BURST_S) + 1
        self._recent += [(now - n * BURST_S, usd / parts) for n in reversed(range(parts))]
        self.total, self.read_at = total, now
        while self._recent[0][0] <= now - RECENT_S:
            self._recent.popleft()
        self.usd_per_hour = sum(usd for _, usd in self._recent) * 3600 / RECENT_S
        self.peak_usd_per_hour = _dearest_burst(list(self._recent)) * 3600 / BURST_S


def _dearest_burst(spends: list[tuple[float, float]]) -> float:
    most, within, first = 0.0, 0.0, 0
    for at, usd in spends:
        within += usd
        while spends[first][0] <= at - BURST_S:
            within -= spends[first][1]
            first += 1
        most = max(most, within)
    return most


class TrafficCounter:
    """Adds up the meters. It may take over from an earlier master's, of which the ledger is left.

    That has no room for the totals of each node, so each is told how much of its own is in it.
    """

    def __init__(self, inherited: Traffic) -> None:
        self.meters: dict[str, Meter] = {}
        self._ended: set[str] = set()  # a late answer of one must not count as a new meter
        self._counted = inherited.ended()
        # Each node that is still there replaces its part of the estimate with a reading.
        self._estimates = [inherited.unread_usd / (inherited.meters or 1)] * inherited.meters

    def note(self, instance: str, reading: Reading, tariff: Tariff, now: float) -> None:
        if instance in self._ended:
            return
        meter, counted = self.meters.get(instance), self._counted
        more = reading.total.since(meter.total if meter else reading.recorded or Volume())
        is_estimated = not meter and reading.recorded is not None and self._estimates
        estimate = self._estimates.pop() if is_estimated else 0
        self._counted = Traffic(
            counted.volume.plus(more),
            counted.efs_usd + more.efs_usd(tariff) - estimate,
            counted.transfer_usd + more.transfer_usd(tariff),
            prices_assumed=counted.prices_assumed or tariff.assumed,
        )
        if meter:
            meter.move_to(reading.total, more.usd(tariff), now)
        else:
            self.meters[instance] = Meter(reading.total, now)

    def traffic(self, ended: Collection[str], now: float) -> Traffic:
        """The instances that have `ended` are counted up to now, and no further."""

        def unread_usd(meter: Meter) -> float:
            return meter.usd_per_hour * max(0.0, now - meter.read_at) / 3600

        self._ended.update(ended)
        last = sum(unread_usd(self.meters.pop(key)) for key in ended if key in self.meters)
        self._counted = replace(self._counted, efs_usd=self._counted.efs_usd + last)
        meters = self.meters.values()
        return replace(
            self._counted,
            unread_usd=sum(map(unread_usd, meters)),
            usd_per_hour=sum(meter.usd_per_hour for meter in meters),
            peak_usd_per_hour=sum(meter.peak_usd_per_hour for meter in meters),
            meters=len(meters),
        )
