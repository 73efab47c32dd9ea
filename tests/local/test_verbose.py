"""`--verbose`, and the progress of long steps."""

import pytest

from tests.support.helpers import Terminal, wait_until


def test_a_terminal_shows_what_a_slow_launch_waits_for(project):
    project.local(0, setup=[f"python3 waiter.py '{project.gate}'"])
    terminal = Terminal("launch")
    terminal.expect(r"\[\d+s\] master: running setup")
    project.gate.touch()
    assert terminal.exit_status() == 0
    assert "\r\x1b[Kmaster: ready" in terminal.text


@pytest.mark.parametrize("step", ["running setup", "running activate"])
def test_a_sweep_says_which_step_of_the_set_up_it_waits_for(project, step):
    line = f"python3 waiter.py '{project.gate}'"
    cluster = project.local(0, **{step.split()[1]: line})
    sweep = cluster.submit({"command": "true"})
    wait_until(lambda: sweep.status().waiting_for == [f"master: setting up ({step})"])
    project.gate.touch()
    assert sweep.wait().ok
