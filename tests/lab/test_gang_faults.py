"""What a gang must not get wrong: who is blamed, what is refused, and what its ranks draw."""

import random

import trialkit


def test_ranks_that_resume_from_one_file_stay_as_alike_or_apart_as_they_were(tmp_path, monkeypatch):
    import numpy
    import torch

    def start(rank):
        monkeypatch.setenv("RANK", str(rank))
        torch.manual_seed(rank)
        random.seed(rank)
        numpy.random.seed(0)  # one shuffle for all
        return trialkit.State(tmp_path)

    def draw():
        return torch.rand(1).item(), random.random(), numpy.random.rand()

    start(1)
    at_first = draw()
    state = start(0)
    draw()
    state.save(1)
    unbroken, resumed = draw(), []
    for rank in range(3):
        start(rank).load(tmp_path)
        resumed.append(draw())
    assert resumed[0] == unbroken
    assert [len(set(column)) for column in zip(*resumed, strict=True)] == [3, 3, 1]
    assert not set(at_first) & set(resumed[1])
