"""A store that is behind takes the attempts since from the trials' records, and runs none again."""

import json
import shutil

from clustertool.model.space import Value, trial_id
from clustertool.providers.cloud.master.backup import pending
from clustertool.store import replica
from clustertool.store.cluster_state import StateFolder
from clustertool.store.records import opened
from clustertool.supervisor import protocol as r
from clustertool.supervisor.offline import cancel_the_rest
from clustertool.supervisor.restore import catch_up_from_claims, read_here, reader_on
from tests.support.helpers import wait_until_started

COUNT = 4


def search(gate):
    waiting = f"echo started; until [ -e '{gate}' ]; do sleep 0.05; done"
    return {
        "name": "b",
        "command": waiting + "; echo step=1 loss=9 {{size}}; echo step=2 loss={{x}}",
        "method": "bayes",
        "run_cap": COUNT,
        "metric": {"name": "loss", "goal": "minimize"},
        "parameters": {"x": {"min": 0.0, "max": 1.0}, "size": {"values": ["s", "l"]}},
    }


def facts(path):
    with opened(path) as store:
        return {
            one.trial: (str(one.state), one.attempts, one.params, store.reports("b", one))
            for one in store.ranking("b")
            if str(one.state) == "succeeded"
        }


def test_what_was_drawn_and_finished_since_the_backup_is_taken_back_in(project, tmp_path):
    cluster = project.local(0, shared={"path": str(tmp_path)})
    sweep, store = cluster.submit(search(project.gate)), StateFolder.of("test").store
    wait_until_started(sweep, 1)
    backup = tmp_path / "backup.sqlite"
    replica.copy_whole(store, backup)
    project.gate.touch()
    assert sweep.wait().ok
    whole, (folder,) = facts(store), tmp_path.glob("test-*/sweeps/b")
    assert (len(whole), facts(backup)) == (COUNT, {})

    def restored(before=lambda store: None, after=lambda store: None, read=read_here):
        copy = shutil.copyfile(backup, tmp_path / f"{len(list(tmp_path.iterdir()))}.sqlite")
        with opened(copy) as behind:
            before(behind)
            for _ in range(2):  # a master that was cut off does it again
                catch_up_from_claims(behind, read, is_over=False)
            after(behind)
            return facts_after_commit(behind, copy), {
                str(state): count for state, count in behind.counts("b").items()
            }

    assert restored() == (whole, {"succeeded": COUNT})
    assert restored(before=cancel_the_rest) == (whole, {"succeeded": COUNT})
    context = cluster._context
    assert (
        restored(read=reader_on(context.node_group().agent(cluster._provider.nodes()[0])))[0]
        == whole
    )

    # The first release kept the setting only in the trial's folder.
    last = list(whole)[-1]
    claim = folder / ".claims" / last / "1"
    told = json.loads(claim.read_text())
    claim.write_text(json.dumps({key: told[key] for key in told if key != "setting"}))
    assert restored()[0] == whole

    # One that may still run keeps its place in the count, and a cancel since then holds.
    (folder / last / "result-1.json").unlink()
    assert restored()[1] == {"succeeded": COUNT - 1, "queued": 1}
    cancel = [pending.encode(r.Cancel("b")), pending.encode(r.Cancel("unknown", ["trial"]))]
    counts = restored(after=lambda store: pending.replay(store, cancel))[1]
    assert counts == {"succeeded": COUNT - 1, "cancelled": 1}

    # Neither records beyond the count nor damaged ones get in, or keep the others out.
    for x in (0.25, 0.5):
        extra = folder / ".claims" / trial_id({"x": Value(repr(x), x), "size": Value("s", "s")})
        extra.mkdir()
        (extra / "1").write_text(
            json.dumps(told | {"setting": {"x": [repr(x), x], "size": ["s", "s"]}})
        )
        (extra / "2").write_text("[")
    assert restored()[1] == {"succeeded": COUNT - 1, "queued": 1}


def facts_after_commit(store, path):
    store.commit()
    return facts(path)
