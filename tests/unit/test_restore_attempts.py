"""A store that is behind takes the attempts since from the trials' records, and runs none again."""

import pytest

from clustertool.model.search_method import Choice, SearchMethod, Uniform
from clustertool.model.space import Value, trial_id
from clustertool.scheduler.restore import setting_of


@pytest.mark.parametrize(
    ("x", "lr", "is_taken"),
    [
        (Value("0.5", 0.5), Value("1e-2", 0.01), True),
        (Value("0.5", 0.5), Value("0.01", 0.01), True),
        (Value("0.5", 0.5), Value("7", 7), False),
        (Value("other.py", "other.py"), Value("1e-2", 0.01), False),
    ],
)
def test_only_a_setting_that_the_search_could_draw_is_taken(x, lr, is_taken):
    choice = Choice((Value("1e-2", 0.01), Value("0.01", 0.01)))
    bases = tuple({"seed": Value(str(n), n)} for n in (1, 2))
    method = SearchMethod("bayes", {"x": Uniform(0, 1), "lr": choice}, 5, bases=bases)
    setting = {"x": x, "lr": lr} | bases[1]
    found = setting_of(method, trial_id(setting), {"x": x.typed, "lr": lr.typed, "seed": 2})
    assert found == (setting if is_taken else None)
