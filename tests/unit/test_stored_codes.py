"""Decisions read codes. The first release stored only words, from which the codes are made once."""

import msgspec
import pytest

from clustertool.model.sweeps import SearchProgress, SkipCause, Trial

TRIAL = {"sweep": "s", "id": "t", "position": 0}


@pytest.mark.parametrize(
    ("stored", "skipped"),
    [
        ({"reason": "the cluster was shut down"}, SkipCause.SHUTDOWN),
        ({"reason": "not run, as the target was reached"}, SkipCause.TARGET_REACHED),
        ({"reason": "cancelled"}, SkipCause.NONE),
        ({"reason": "other words", "skipped": "shutdown"}, SkipCause.SHUTDOWN),
        ({"reason": "the cluster was shut down", "skipped": ""}, SkipCause.NONE),
    ],
)
def test_why_a_trial_was_skipped(stored, skipped):
    assert msgspec.convert(TRIAL | stored, Trial).skipped is skipped


def test_whether_a_search_ran_out_of_settings():
    def is_exhausted(**stored):
        return msgspec.convert(stored, SearchProgress).is_exhausted

    assert is_exhausted(ended="its parameters have no other settings")
    assert is_exhausted(ended="other words", is_exhausted=True)
    assert not is_exhausted(ended="it reached the target")
