"""Whether a submission joins a sweep or becomes a new version, with no cluster."""

import pytest

from clustertool.config.sweep_file import read_sweep
from clustertool.model.sweep_versions import choose_version
from clustertool.model.sweeps import Code, SweepRecord

PLAN = read_sweep({"command": "python t.py"}).plan
OLD, TODAY = Code("files-1", "v1", data=()), Code("files-2", "v2", data=())
FIRST = SweepRecord(
    name="s", family="s", plan=PLAN, code=OLD, storage="~", shared=False, submitted=1
)


def chosen(changes, plan=PLAN, unfinished=(), replaces=False):
    return choose_version("s", plan, TODAY, [FIRST], unfinished, replaces, lambda old: changes)


def test_the_same_code_under_another_hash_keeps_its_version_and_gets_today_s_files():
    assert chosen([]) == (Code("files-2", "v1", data=()), [])


def test_another_command_is_a_new_version_even_with_the_same_code():
    code, notices = chosen([], read_sweep({"command": "python t.py -v"}).plan)
    assert code == TODAY
    assert notices == ["This is a new sweep, s-2, because since s:\n  `command` was changed"]


@pytest.mark.parametrize(
    ("replaces", "fate"),
    [(False, "s@1 goes on. To stop it: fab cancel --name s@1"), (True, "s@1 is cancelled.")],
)
def test_a_new_version_lists_ten_changes_and_says_what_becomes_of_the_last(replaces, fate):
    code, (why, older) = chosen([f"{n}.py was changed" for n in range(13)], PLAN, ["s"], replaces)
    assert (code, older) == (TODAY, fate)
    assert why.endswith("  9.py was changed\n  and 3 more files")
