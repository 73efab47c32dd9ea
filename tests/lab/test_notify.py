"""`notify` from a supervisor on the user's first host."""

from tests.support.helpers import said, wait_until
from tests.support.own_master import left_on
from tests.support.webhook import TOKEN, Webhook, holders_of


def test_the_master_keeps_the_address_to_itself_and_speaks_before_it_shuts_down(lab, project):
    hosts = lab.start(2)
    hosts[0].offer_packages()
    with Webhook("10.77.0.1") as hook, Webhook("10.77.0.1", status=500) as broken:
        addresses = [hook.url, f"json://{broken.place}/{TOKEN}"]
        cluster = project.on(lab, supervisor="master", notify=addresses)
        cluster.submit({"name": "first", "command": "env; cat cluster.yaml"})
        hook.wait_for("done")
        (problem,) = wait_until(lambda: cluster.status().notify)
        assert (problem.address, problem.cause) == ("address 2", "JSON answered with HTTP 500")
        assert "took a test from the master" in said(project.fab("doctor", "--notify", expect=1))
        (kept,) = holders_of(TOKEN, project.state, *(host.home for host in hosts))
        assert kept.stat().st_mode & 0o777 == 0o600

        hook.status = None  # the first try hangs for longer than a shutdown takes
        cluster.submit({"name": "last", "command": "true", "shutdown_when_done": True})
        cluster.close()
        wait_until(lambda: hook.refused)
        hook.status = 200
        wait_until(lambda: not any(map(left_on, hosts)))
    assert [(message["event"], message["sweep"]) for message in hook.messages()] == [
        ("done", "first"),
        ("test", None),
        ("done", "last"),
        ("shutdown", None),
    ]
    assert not holders_of(TOKEN, project.state, *(host.home for host in hosts))
