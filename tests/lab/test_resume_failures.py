"""A resumed program fails: is its checkpoint to blame?"""

import argparse
import io
import traceback

import pytest
import torch

from agent.checkpoints.failures import fault_in
from tests.support.helpers import log_of

SCRIPT = """
import argparse, sys, zipfile
parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("--resume")
parser.add_argument("--odd")
args = parser.parse_args()
if args.odd:
    sys.exit("that is not how I resume")
if args.resume:
    sys.exit(print("restored", zipfile.ZipFile(args.resume).read("step").decode()))
print("from the start", flush=True)
with zipfile.ZipFile("ckpt.pt", "w") as archive:
    archive.writestr("step", "7")
sys.exit(1)
"""


def saved(content):
    torch.save(content, buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("load", "fault"),
    [
        (lambda: torch.load(io.BytesIO(saved({})[:200])), "damage"),
        (lambda: torch.load(io.BytesIO(b"\xff" * 99)), "damage"),
        (lambda: torch.nn.Linear(1, 2).load_state_dict({}), "damage"),
        (lambda: torch.load("out/optimizer.pt"), "damage"),
        (lambda: torch.load("out/work/out/model.pt"), ""),
        (lambda: torch.load("work/out/model.pt.pt"), ""),
        (lambda: torch.load("vocabulary.json"), ""),
        (lambda: torch.load("."), "arguments"),
        (lambda: torch.load(io.BytesIO(saved(argparse.Namespace()))), "weights_only"),
        (lambda: __import__("no_such_package"), "code"),
        (lambda: int("model.pt"), ""),
    ],
)
def test_what_a_real_traceback_blames(load, fault):
    with pytest.raises(Exception) as raised:  # noqa: PT011
        load()
    log = "No module named 'apex'\n" + "".join(traceback.format_exception(raised.value))
    assert fault_in(log, 1, "work/out/model.pt") == fault


@pytest.mark.parametrize(
    ("log", "status", "fault"),
    [
        ("usage: t.py [-h]\nt.py: error: unrecognized arguments: --resume x", 2, "arguments"),
        ("mismatched input '=' expecting <EOF>\nSee the manual", 1, "arguments"),
        ("Could not override 'ckpt'.\nTo append to your config use +ckpt=x", 1, "arguments"),
        ("Error: No such option: --resume", 2, "arguments"),
        ("t: error: argument -r: bad\n" + "x\n" * 40 + "errors.ChildFailedError: ", 1, "arguments"),
        ("No module named 'apex'\n" + "x\n" * 40, 1, ""),
        ("No module named 'apex'", 139, ""),
        ("", 137, "node"),
    ],
)
def test_what_other_last_words_blame(log, status, fault):
    assert fault_in(log, status, "work/model.pt") == fault


@pytest.mark.parametrize(("flag", "attempts"), [("--ckpt", 2), ("--odd", 5)])
def test_a_resume_that_fails_on_its_flags_never_discards_training(project, flag, attempts):
    project.write("t.py", SCRIPT)
    keys = {"command": "python3 t.py", "resume_args": flag + " {{checkpoint}}", "retries": 1}
    sweep = project.local(workers=0).submit(keys)
    (result,) = sweep.wait()
    assert (result.state, result.attempts) == ("failed", attempts)
    assert "work/ckpt.pt, which is kept" in result.reason
    assert "`resume_args`" in result.reason
    assert not [note for attempt in result.history for note in attempt.notes]

    project.write(
        "t.py",
        SCRIPT.replace('"--odd"', '"--o", dest="odd"').replace(
            '"--resume"', f'"--resume", "{flag}"'
        ),
    )
    sweep.resume(new_code=True)
    assert [result.state for result in sweep.wait()] == ["succeeded"]
    assert (log_of(sweep).count("from the start"), "restored 7" in log_of(sweep)) == (1, True)


def test_a_trial_that_could_resume_says_why_it_starts_over(project):
    keys = {"command": "false", "resume_args": "{{checkpoint}}", "retries": 1}
    (result,) = project.local(workers=0).submit(keys).wait()
    first, second = (" ".join(attempt.notes) for attempt in result.history)
    assert (first, "has no complete checkpoint. If it had saved" in second) == ("", True)
