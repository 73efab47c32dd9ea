"""Where PyTorch's processes meet: ports that scripts name, and frameworks with no launcher."""

import runpy
import sys

import pytest

from tests.support.helpers import ROOT

ON_TWO_NODES = {"CLUSTERTOOL_NO_LAUNCHER": "2", "NODE_RANK": "1"}
TWO_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.mark.parametrize(
    ("packages", "rank", "world_size", "env", "is_stopped"),
    [
        ({"lightning"}, 1, 2, ON_TWO_NODES | TWO_GPUS, False),
        ({"lightning"}, 2, 4, ON_TWO_NODES, True),
        ({"pytorch_lightning"}, 2, 2, ON_TWO_NODES, True),  # it was not told of the nodes
        ({"lightning", "multiprocessing"}, 2, 4, ON_TWO_NODES, False),
        ({"lightning"}, 2, 4, ON_TWO_NODES | {"TORCHELASTIC_RUN_ID": "x"}, False),
        ({"lightning"}, 2, 4, {}, False),
        ({"accelerate"}, 1, 2, ON_TWO_NODES | TWO_GPUS, True),
        ({"accelerate"}, 1, 2, ON_TWO_NODES | {"CUDA_VISIBLE_DEVICES": "3"}, False),
        ({"accelerate"}, 2, 4, ON_TWO_NODES | TWO_GPUS | {"LOCAL_SIZE": "2"}, False),
        ({"__main__"}, 1, 2, ON_TWO_NODES | TWO_GPUS, False),
    ],
)
def test_who_needs_a_launcher(monkeypatch, packages, rank, world_size, env, is_stopped):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    hook = runpy.run_path(str(ROOT / "remote/startup/_clustertool_torch.py"))
    problem = hook["lack_of_launcher"](packages, rank, world_size, env)
    assert ("launcher: torchrun" in problem) == is_stopped
