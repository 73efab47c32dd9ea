"""`notify` through crashes, a lost store and a cluster's own shutdown."""

import base64
import gzip
import os
import re
import signal

import pytest

from tests.support.helpers import is_alive, said, wait_until, wait_until_started
from tests.support.webhook import Webhook

JOB = {"name": "job", "command": "true"}


@pytest.fixture
def hook():
    with Webhook() as hook:
        yield hook


def kill_supervisor(project):
    os.kill(pid := project.daemon_pid("supervisor"), signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))


def test_a_message_outlasts_a_dead_endpoint_and_a_crash_and_only_a_new_end_is_news(project, hook):
    project.local().submit({"name": "before", "command": "true"}).wait()
    hook.status, cluster = 503, project.local(notify=hook.url)
    sweep = cluster.submit({"name": "job", "command": f"test -e {project.gate}"})
    sweep.wait()
    wait_until(lambda: cluster.status().notify)
    assert "1 message not delivered to address 1" in said(project.fab("status"))
    assert "HTTP 503" in said(project.fab("doctor"))
    kill_supervisor(project)
    hook.status = 200
    cluster.launch()
    (failed,) = hook.wait_for("failed")
    assert (failed["sweep"], failed["best"], failed["counts"]) == ("job", None, {"failed": 1})
    wait_until(lambda: not cluster.status().notify)

    kill_supervisor(project)
    project.gate.touch()
    sweep.resume()
    hook.wait_for("done")
    cluster.shutdown()
    assert [message["event"] for message in hook.messages()] == ["failed", "done", "shutdown"]


def test_a_store_from_the_backup_tells_only_of_the_ends_that_no_supervisor_saw(project, hook):
    cluster = project.local(notify={"urls": hook.url, "events": ["done"]})
    later = project.gate.with_name("later")
    cluster.submit(project.waiting_sweep(1, name="first"))
    wait_until_started(cluster.submit(project.waiting_sweep(1, later, name="unseen")), 1)
    project.gate.touch()
    hook.wait_for("done")
    kill_supervisor(project)
    later.touch()
    wait_until(lambda: list(project.state.glob("**/sweeps/unseen/*/result-1.json")))
    for file in (project.state / "clusters/test").glob("store.sqlite*"):
        file.unlink()
    assert "restored from its backup" in said(project.fab("attach"))
    cluster.submit(JOB)
    hook.wait_for("done", 3)
    cluster.shutdown()
    assert sorted(message["sweep"] for message in hook.messages()) == ["first", "job", "unseen"]


def test_a_cluster_that_shuts_itself_down_says_so_first(project, hook):
    cluster = project.local(notify=hook.url)
    cluster.submit(JOB | {"shutdown_when_done": True})
    pid = project.daemon_pid("supervisor")
    wait_until(lambda: not is_alive(pid))
    done, shutdown = hook.messages()
    assert (done["event"], shutdown["event"], shutdown["sweep"]) == ("done", "shutdown", None)
    assert "shutdown_when_done" in shutdown["text"]


def test_the_report_hides_an_address_in_the_log_of_a_running_trial(project, hook):
    project.gate.write_text(f"started, posting to {hook.url}")
    job = JOB | {"command": f"cat {project.gate}; python3 waiter.py never"}
    wait_until_started(project.local(0, notify=hook.url).submit(job), 1)
    project.fab("report", "--output", "page.html")
    packed = re.findall(r"H4sI[\w+/=]{99,}", (project.folder / "page.html").read_text())  # gzip
    assert b"posting to ***" in b"".join(gzip.decompress(base64.b64decode(one)) for one in packed)
