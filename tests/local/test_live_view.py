"""The live view of a `local` cluster."""

import contextlib

from clustertool.report.live_frame import frame
from tests.support.invented import invent


def text_of(view, width=80, height=24):
    return "\n".join(line.plain for line in frame(view, width, height, "Ctrl-C"))


def test_the_first_frame_that_says_a_sweep_has_ended_has_its_true_best(project):
    invent("s", [({"lr": lr}, [{"loss": lr / 10}]) for lr in (3, 1, 2)])
    cluster = project.local()
    sweep = cluster.sweep()
    with contextlib.closing(cluster.monitor()) as monitor:
        assert "3/3\n  best: loss=0.1 " in text_of(monitor.view([sweep.status()]))
