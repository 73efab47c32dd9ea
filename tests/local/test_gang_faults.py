"""What a gang must not get wrong: who is blamed, what is refused, and what its ranks draw."""

from tests.support.helpers import said

# Both report, and then rank 1 waits while rank 0 evaluates for longer than `stall_after`.
EVALUATES = """
import os, time
for step in range(3):
    print(f"step={step} loss=1")
if os.environ["RANK"] == "0":
    for n in range(70):
        print(f"\\rValidation:  1%|#| {n}/70 [00:01<00:01]", end="")
        time.sleep(0.1)
    open("evaluated", "w").close()
while not os.path.exists("evaluated"):
    time.sleep(0.1)
"""


def test_a_rank_that_waits_while_the_first_evaluates_has_not_stalled(project):
    project.write("evaluates.py", EVALUATES)
    keys = {"nodes": 2, "stall_after": "4s", "stall_startup": "60s"}
    sweep = project.local().submit({"command": "python3 evaluates.py", **keys})
    assert "Its last is 1" in said(project.fab("logs", "--follow", "--rank", "2", expect=2))
    (result,) = sweep.wait()
    assert result.state == "succeeded", result.reason
