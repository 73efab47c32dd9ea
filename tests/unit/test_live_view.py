"""The live view's frames and its estimate."""

import heapq
import re

from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from agent.node.activity import machine_use
from clustertool import TrialState
from clustertool.model.cost import Cost
from clustertool.model.node import NodeStatus
from clustertool.model.plan import Metric
from clustertool.model.space import Value
from clustertool.model.visible_gpus import Gpu
from clustertool.report.live_frame import frame
from clustertool.results.eta import Forecast, forecast_of
from clustertool.results.ranking import Results
from clustertool.results.status import ClusterView, SweepStatus, SweepView
from clustertool.results.trial_result import TrialResult
from clustertool.tasks.terminal.live_view import _encodable, _rest_after

LOSS = Metric("val/loss")


def trial(n, state="running", seconds=None, loss=0.25, **params):
    params = params or {"lr": 0.1 / (n + 3), "batch": 16}
    return TrialResult(
        trial=f"{n:012x}",
        setting={name: Value(str(value), value) for name, value in params.items()},
        state=TrialState(state),
        attempts=1,
        node=f"worker-{n + 1}",
        metrics={"step": 1234567.0, LOSS.name: loss},
        seconds=seconds,
    )


def node(n):
    place = {"name": f"worker-{n + 1}", "role": "worker", "address": ""}
    if n == 41:
        return NodeStatus(**place, state="unreachable", error="no answer\nin 10s")
    is_idle = n in (1, 57, 58)
    gpus = tuple(Gpu(g, "", "A10", 20480, 24576, 0 if is_idle else 60 + n % 40) for g in range(4))
    return NodeStatus(**place, state="idle" if is_idle else "busy", gpus=gpus, cpu_percent=n % 50)


def view(nodes, sweeps, running, **params):
    def sweep(name):
        counts = {TrialState.QUEUED: 2 * running, TrialState.RUNNING: running}
        status = SweepStatus(
            name,
            counts | {TrialState.SUCCEEDED: 100},
            [trial(n, **params) for n in range(running)],
            waiting_for=["worker-42: unreachable\nmore"],
        )
        forecast = Forecast(trial(999, "succeeded", loss=0.125, **params), None, 600, 700)
        return SweepView(status, LOSS, forecast, {one.trial: 300 for one in status.running})

    cost = Cost(12.4, 9.8, 50, 13_800)
    return ClusterView(
        "big", "aws", [sweep(f"s{n}") for n in range(sweeps)], [*map(node, range(nodes))], cost
    )


def text_of(view, width=80, height=24):
    return "\n".join(line.plain for line in frame(view, width, height, "Ctrl-C"))


def test_two_hundred_nodes_and_two_sweeps_show_in_80_columns_and_24_rows():
    text = text_of(view(200, 2, 98))
    assert "200 nodes, 196 busy, 3 idle, 1 unreachable" in text
    assert "Spent $12.40 of $50.00; $9.80 an hour, enough for 3h50m" in text
    assert "unreachable: worker-42\n  idle: worker-[2,58-59]" in text
    assert re.search(r"GPU  79% [▁-█]+x[▁-█]+\n(.*\n)*  CPU  24% ", text)
    for part in ("100/394, about 25m left", "best so far: val/loss=0.125", "more running"):
        assert text.count(part) == 2
    assert len(re.findall(r"worker-1 +0{12}  step=1234567  val/loss=0.25  lr=0.03333", text)) == 2
    assert re.search(
        r"worker-2  idle  CPU ─+ +1%  4 GPUs ─+ +0%  80/96 GiB", text_of(view(3, 1, 2))
    )


@given(*(st.integers(0, most) for most in (220, 9, 30)), st.integers(20, 200), st.integers(2, 60))
def test_a_frame_fits_its_terminal_and_values_stay_text(nodes, sweeps, running, width, height):
    hostile = {"[red]x": "\x1b[2J\n:smile:", "名前": "全角" * 30}
    text = text_of(view(nodes, sweeps, running, **hostile), width, height)
    lines = text.split("\n")
    assert len(lines) <= height
    assert max(map(cell_len, lines)) <= width
    assert lines[-1] == "Ctrl-C"
    assert "\x1b" not in text
    if height >= 24 and sweeps:
        assert f"s{sweeps - 1}: " in text
    if width >= 120 and "best so far" in text:
        assert r"[red]x=\x1b[2J\n:smile:" in text


@given(st.integers(0, 50), st.lists(st.integers(0, 100), min_size=1, max_size=8))
def test_the_time_left_is_that_of_dealing_the_queue_to_the_slots(queued, elapsed):
    free_at = sorted(100 - seconds for seconds in elapsed)
    for _ in range(queued):
        heapq.heapreplace(free_at, free_at[0] + 100)
    assert Forecast(mean_s=100, longest_s=100).time_left_s(queued, elapsed) == max(free_at)


def test_neither_early_failures_nor_one_lucky_repeat_mislead_the_forecast():
    assert forecast_of(Results("s", LOSS, [trial(0, "failed", 1)])).time_left_s(5, [1]) is None
    runs = [("a", 0, 2), ("a", 1, 4), ("b", 0, 1)]
    ended = [trial(n, "succeeded", 10, x, way=w, seed=s) for n, (w, s, x) in enumerate(runs)]
    forecast = forecast_of(Results("s", LOSS, ended, "seed"))
    assert (forecast.group.params, forecast.group.mean) == ({"way": "a"}, 3)
    assert [forecast.time_left_s(0, [seconds]) for seconds in (4, 100)] == [6, None]


def test_slow_answers_slow_the_view_but_one_time_out_does_not_freeze_it():
    assert [_rest_after(seconds) for seconds in (0.01, 1, 60)] == [1, 4, 10]


def test_a_frame_is_plain_ascii_where_the_terminal_has_nothing_else():
    text = text_of(view(200, 1, 20, name="é"))
    shown = _encodable(text, "ascii")
    assert (len(shown), shown.count("?")) == (len(text), text.count("é"))


def test_cpu_use_is_of_all_cores_and_waiting_for_a_disk_is_none():
    assert machine_use([9] * 8, [29, 9, 14, 69, 24, 9, 9, 9], {1: 400}, 4) == 25
    assert machine_use([], [], {1: 100, 2: 100}, 8) == 25
