"""When a program that saves folders may be signalled."""

from tests.support.helpers import log_of, wait_until

# It is always amid a save, and no file of its says when one is whole.
RESTLESS = """
import itertools, pathlib, sys, time
if sys.argv[1:]:
    sys.exit(print("restored", pathlib.Path(sys.argv[1], "weights").read_text()))
for step in itertools.count(10):
    folder = pathlib.Path(f"checkpoint_{step}")
    folder.mkdir()
    (folder / "weights").write_text("begun")
    time.sleep(0.2)
    (folder / "weights").write_text("ended")
    print("saved", step, flush=True)
"""


def test_cancel_does_not_wait_out_the_grace_of_a_restless_saver_nor_trust_its_last(project):
    project.write("restless.py", RESTLESS)
    keys = {"checkpoints": "checkpoint_*", "resume_args": "{{checkpoint}}", "stop_grace": "1h"}
    sweep = project.local().submit({"command": "python3 restless.py", **keys})
    wait_until(lambda: "saved 12" in log_of(sweep))
    sweep.cancel()
    sweep.resume()
    assert sweep.wait().ok
    assert "restored ended" in log_of(sweep)
