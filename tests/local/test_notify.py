"""`notify` through `fab` and a real supervisor, to stand-ins on loopback."""

import subprocess

import pytest

from tests.support.helpers import said, wait_until
from tests.support.webhook import TOKEN, Webhook, holders_of

GRID = {
    "name": "grid",
    "command": "test {{lr}} != 0.5 || { echo OSError: @everyone $HUB_PASS; exit 3; }; "
    "env; cat cluster.yaml; git show HEAD:cluster.yaml; echo loss={{lr}}",
    "parameters": {"lr": [0.1, 0.01, 0.5]},
    "metric": {"name": "loss", "goal": "minimize"},
}


@pytest.fixture
def hook():
    with Webhook() as hook:
        yield hook


def test_each_address_hears_once_of_the_winner_and_the_cause_and_stays_secret(
    project, hook, monkeypatch
):
    with Webhook() as ntfy, Webhook(status=None) as hanging:
        monkeypatch.setenv("MY_NTFY", f"ntfy://{ntfy.place}/{TOKEN}")
        monkeypatch.setenv("HUB_PASS", "hunter2hunter2")
        project.local(notify=hook.url)
        for words in ("init -q", "add .", "-c user.name=a -c user.email=a@b commit -qm first"):
            subprocess.run(["git", *words.split()], check=True)
        project.local(notify=[hanging.url, hook.url, "$MY_NTFY"], secrets=["HUB_PASS"])
        project.write("grid-search.yaml", GRID)
        ran = project.fab("run-grid-search", "--verbose", expect=1)
        (done,) = hook.wait_for("done")
        (pushed,) = wait_until(ntfy.messages)
        wait_until(lambda: hanging.refused)

        best = project.json("results")[0]
        assert (done["cluster"], done["sweep"]) == ("test", "grid")
        assert done["counts"] == {"succeeded": 2, "failed": 1}
        assert done["best"] == {
            "trial": best["trial"],
            "params": {"lr": 0.01},
            "metric": "loss",
            "value": 0.01,
        }
        assert done["text"] == f"{pushed['title']}\n{pushed['message']}"
        assert f"Best: trial {best['trial']}, loss 0.01: lr=0.01\n" in done["text"]
        assert "OSError: @\u200beveryone ***\n" in done["text"]
        assert "fab fetch --name grid --best" in done["text"]

        shut = project.fab("shutdown", "--verbose")
    assert [message["event"] for message in hook.messages()] == ["done", "shutdown"]
    assert TOKEN not in said(ran) + said(shut)
    assert holders_of("$CLUSTERTOOL_NOTIFY_2", project.results)  # the trials printed their copy
    assert not holders_of(TOKEN, project.state, project.results)


def test_doctor_sends_a_test_only_when_asked_and_a_bad_address_stops_a_launch(project, hook):
    with Webhook(status=404) as gone:
        cluster = project.local(notify=[hook.url, gone.url])
        assert "2 addresses are valid" in said(project.fab("doctor"))
        assert not hook.taken
        for count in (1, 2):  # the second time through the supervisor
            text = said(project.fab("doctor", "--notify", "--verbose", expect=1))
            assert len(hook.messages("test")) == count
            assert "address 2 took no test from this machine: it answered with HTTP 404" in text
            assert TOKEN not in text
            cluster.launch()
    project.local(notify=f"slak://{TOKEN}")
    text = said(project.fab("launch", expect=2))
    assert "`notify`: address 1: its scheme is unknown" in text
    assert TOKEN not in text
