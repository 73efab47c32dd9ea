"""A running program whose state lies in two files is stopped between them."""

from tests.support.checkpoint_split_state import sweep_of
from tests.support.helpers import log_of, wait_until


def test_a_power_cut_between_two_files_moves_the_save_before(lab, project):
    a, b = lab.start(2)
    timeouts = {"connect": 1, "silence": 2, "node_lost": 2}
    cluster = project.on(lab, timeouts=timeouts, shared={"path": "/srv"})
    sweep = cluster.submit(sweep_of(project, "a/model.pt b/optimizer.pt 4 /srv/go"))
    wait_until(lambda: "between" in log_of(sweep))
    (a if a.runs("splitter.py") else b).power_off()
    (lab.shared / "go").touch()
    (result,) = sweep.wait()
    assert (result.state, result.attempts) == ("succeeded", 2), log_of(sweep)
    assert result.history[1].checkpoint == "work/a/model.pt"
    assert "from 0" not in log_of(sweep).partition("between")[2]
