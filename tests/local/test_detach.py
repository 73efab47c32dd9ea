"""What a submission that is not followed says."""

import json


def test_it_says_that_this_machine_must_stay_awake_while_trials_are_left(project):
    cluster = project.local(1)
    project.write("grid-search.yaml", project.waiting_sweep(1))
    done = project.fab("run-grid-search", "--detach", "--json")
    assert done.stderr.count("Keep this machine awake") == 1
    assert len(json.loads(done.stdout)) == 1

    project.gate.touch()
    cluster.sweep().wait()
    assert "awake" not in project.fab("run-grid-search", "--detach").stderr
