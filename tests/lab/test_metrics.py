"""Reading the event files that the real TensorBoard writer leaves."""

import json
import math

import pytest

from agent.metrics.tails import EventTail
from clustertool.api.metrics import read_file
from clustertool.model.plan import Metric
from clustertool.results.summary import MetricSummary, last_values_of
from tests.support.metrics import DIP, PAST_FULL_RATE, assert_it_keeps_the_dip_and_the_end


@pytest.mark.parametrize("as_tensor", [False, True])
def test_so_does_one_in_an_event_file(tmp_path, as_tensor):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path, max_queue=PAST_FULL_RATE) as writer:
        for step, value in enumerate(DIP):
            writer.add_scalar("acc", value, step, new_style=as_tensor)
    assert_it_keeps_the_dip_and_the_end(read_file(tmp_path, Metric("acc")))


def test_folders_that_differ_only_in_a_split_are_series_of_one_tag(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    logged = [("pos_eval", "loss", 2), ("pos_train", "loss", 1), ("my_test", "acc", 3)]
    for folder, tag, value in logged:
        with SummaryWriter(tmp_path / folder) as writer:
            writer.add_scalar(tag, value, 5)
    values = last_values_of([MetricSummary.of(read_file(tmp_path, None))])
    assert values == {"step": 5, "loss": 2, "loss::eval": 2, "loss::train": 1, "acc": 3}


def test_a_node_sees_the_metrics_own_values_in_an_event_file(tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path) as writer:
        for step, value in enumerate([0.5, math.inf]):
            writer.add_scalar("val_loss", value, step)
            writer.add_scalar("loss", 7, step)
            writer.add_scalar("best/val_loss", 7, step)
    (news,) = EventTail(next(tmp_path.iterdir()), "val_loss").read(True)
    assert news.reports == [0.5, math.inf]


def test_series_that_share_a_tag_stay_apart_and_pictures_stay_on_the_node(tmp_path):
    from tensorboard.summary import Writer  # which writes tensors, as TensorFlow 2 does
    from torch import randn
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "run") as writer:
        writer.add_scalars("Loss", {"train": 0.1, "test": math.nan}, 5)
        writer.add_scalar("acc", 0.9, 5)
        writer.add_histogram("weights", randn(1000), 5)
        writer.add_text("note", "7", 5)
        writer.add_hparams({"lr": 1}, {})
    for folder, value in (("train", 0.3), ("validation", 0.4)):
        writer = Writer(str(tmp_path / folder))
        writer.add_scalar("epoch_loss", value, 5)
        writer.close()
    assert last_values_of([MetricSummary.of(read_file(tmp_path, None))]) == pytest.approx(
        {"step": 5, "Loss/train": 0.1, "Loss/test": math.nan, "acc": 0.9}
        | {"train/epoch_loss": 0.3, "validation/epoch_loss": 0.4},
        nan_ok=True,
        rel=0,
        abs=0,
    )
    (own,) = (tmp_path / "run").glob("*tfevents*")
    assert len(json.dumps([news.points for news in EventTail(own, "").read(True)])) < 1000
