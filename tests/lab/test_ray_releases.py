"""Other releases of Ray, and its agents. These are outlines of them, and start no Ray."""

from tests.support.helpers import log_of
from tests.support.ray_outlines import OUTLINE


def test_on_own_hosts_a_ray_without_tokens_runs_only_if_the_sweep_allows_it(lab, project):
    lab.start()
    for name, text in OUTLINE.items():
        (lab.shared / "ray" / name).parent.mkdir(parents=True, exist_ok=True)
        (lab.shared / "ray" / name).write_text(text)
    cluster = project.on(lab, env={"PYTHONPATH": "/srv"})
    file = {"command": "echo the driver ran", "launcher": "ray"}
    sweep = cluster.submit(file)
    assert not sweep.wait().ok
    assert "allow_open_ports" in log_of(sweep)
    assert "the driver ran" not in log_of(sweep)
    cluster.submit(file | {"allow_open_ports": True}).resume()
    assert sweep.wait().ok
