"""Points read from a program's output."""

from agent.metrics.parser import MetricReader
from agent.metrics.points import ROWS_AT_FULL_RATE, OutputPoints
from clustertool.model.plan import Metric
from clustertool.results.summary import MetricSummary


def points(output, name="", pattern="", size=1 << 16):
    data = output.encode() if isinstance(output, str) else output
    printed = OutputPoints(MetricReader(name, pattern))
    chunks = [*(data[n : n + size] for n in range(0, len(data), size)), b""]
    found = (printed.points_of(printed.rows_in(chunk), 0, not chunk) for chunk in chunks)
    return [{"seconds": 0, **point} for some in found for point in some]


PAST_FULL_RATE = 2 * ROWS_AT_FULL_RATE
DIP = [100 + min(abs(n - PAST_FULL_RATE + 99), 800) for n in range(PAST_FULL_RATE)]


def assert_it_keeps_the_dip_and_the_end(rows):
    assert len(rows) <= ROWS_AT_FULL_RATE + 50
    metrics = (Metric("acc", "minimize", rank_by=by) for by in ("best", "last"))
    best, last = map(MetricSummary.of(rows).reading, metrics)
    assert (best.value, best.at, last.value) == (100, {"step": PAST_FULL_RATE - 99}, 198)
