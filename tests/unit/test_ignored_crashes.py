"""A Python that crashes where no exit status tells of it fails its trial, or puts it in doubt."""

import os
import shutil
import sys

import pytest
from msgspec.structs import replace

from agent.crashes.watch import examine, watched
from agent.scope import Scope
from agent.shell import start_bash
from agent.workspace.imports import WITH_STARTUP
from clustertool.model.plan import Metric
from clustertool.model.sweeps import TrialState
from clustertool.results.ranking import Results
from clustertool.results.trial_result import TrialResult

FILES = {
    "t.py": "print('loss=0.1')\nraise ValueError('secret')",
    "ok.py": "print('loss=0.2')",
    "exits.py": "raise SystemExit(3)",
    "typo.py": "print(",
    "hooked.py": "import sys\nsys.excepthook = lambda *_: None\n1 / 0",
    "pipe.py": "raise BrokenPipeError",
    "numpy.py": "",
    "../../site-packages/library.py": "import multiprocessing, subprocess\n"
    "def run(*words): subprocess.run(words)\n"
    "def work(target): p = multiprocessing.Process(target=target); p.start(); p.join()\n"
    "def call(function): function()",
}
LAUNCHER = """\
import asyncio, multiprocessing as mp, os, signal, subprocess, sys, threading, time
from multiprocessing import Process
sys.path.append('../../site-packages')
def bad(*_): raise ValueError('secret')
def ok(*_): print('loss=0.2')
def oom(): signal.raise_signal(9)
def cut_off(): raise EOFError
if __name__ == '__main__':
"""
JOINED = "p = Process(target=bad); p.start(); p.join()"
WORKERS = (
    "ps = [Process(target=f) for f in (bad, ok)]\nfor p in ps: p.start()\nfor p in ps: p.join()"
)
POLLED = "p = subprocess.Popen(['python', '{}'])\nwhile p.poll() is None: time.sleep(0.01)"
AWAITED = (
    "async def main():\n    p = await asyncio.create_subprocess_{}\n    {}\nasyncio.run(main())"
)
FAILS = [
    JOINED,
    "Process(target=bad).start()",
    f"{JOINED}; print('ended with', p.exitcode)",
    f"def main():\n    {JOINED}\nmain()\nprint('done')",
    f"import numpy\n{WORKERS}",
    f"mp.set_start_method('spawn')\n{JOINED}",
    "p = mp.get_context('forkserver').Process(target=bad); p.start(); p.join()",
    "class Worker(Process):\n    run = bad\nw = Worker()\nw.start()",
    "p = Process(target=oom); p.start(); p.join()",
    "p = Process(target=sys.exit, args=[3]); p.start(); p.join()",
    "print(os.popen('python t.py').read())",
    "f = os.popen('python t.py | cat'); f.read(); f.close()",
    "os.popen('python -m t').read()",
    "os.popen('python typo.py').read()",
    "os.popen('python hooked.py').read()",
    "subprocess.Popen(['python', 't.py'], stdout=-1).stdout.read()",
    "subprocess.run(['true']).returncode\n" + POLLED.format("t.py"),
    POLLED.format("exits.py"),
    AWAITED.format("exec('python', 't.py')", "await p.wait()"),
    AWAITED.format("shell('python t.py | cat')", "await p.communicate()"),
]
DOUBTS = [
    f"{JOINED}; ok()",
    f"{JOINED}\nif not os.path.exists('model'): print('no model')",
    f"def fits():\n    {JOINED}\nok(fits())",
    "for f in (bad, ok):\n    p = Process(target=f); p.start(); p.join()\n    if f is ok: break",
    f"import numpy; ok(); {JOINED}",
    "p = Process(target=bad, daemon=True); p.start(); p.join()",
    f"import library\ndef objective():\n    {JOINED}\nlibrary.call(objective)",
    "import library; library.run('python', 't.py')",
    "import numpy; os.system('python t.py')",
    "import numpy; os.popen('python t.py').read()",
    "if 'acc' not in os.popen('python t.py').read(): ok()",
    "t = threading.Thread(target=bad); t.start(); t.join()",
]
SOUND = [
    "p = Process(target=ok); p.start(); p.join()",
    f"{JOINED}\nif p.exitcode: ok()",
    "p = Process(target=time.sleep, args=[60]); p.start(); p.terminate(); p.join()",
    "p = Process(target=time.sleep, args=[60]); p.start(); p.kill(); p.join()",
    "Process(target=time.sleep, args=[60], daemon=True).start()",
    "p = Process(target=cut_off); p.start(); p.join()",
    "import library; library.work(bad)",
    "with mp.Pool(1) as pool: pool.apply_async(bad).wait()",
    "t = threading.Thread(target=bad, daemon=True); t.start(); t.join()",
    "t = threading.Thread(target=sys.exit); t.start(); t.join()",
    "import code; code.InteractiveInterpreter().runsource('bad()')",
    "os.popen('python t.py || true').read()",
    "os.popen('python pipe.py').read()",
    "os.popen('python -c \"import absent\"').read()",
    "f = os.popen('python t.py'); f.read()\nif f.close(): ok()",
    POLLED.format("t.py") + "\nif p.returncode: ok()",
    POLLED.format("t.py") + "\nif p.poll() != 0: ok()",
    AWAITED.format("exec('python', 't.py')", "if await p.wait(): ok()"),
    "if os.system('python t.py'): ok()",
    "subprocess.run(['python', 't.py'], check=False)",
    "import numpy; os.system('python exits.py')",
    "try: subprocess.run(['python', 't.py'], check=True)\nexcept Exception: ok()",
    "import library; library.run('env', 'TORCHELASTIC_RUN_ID=1', 'python', 't.py')",
]
UNCHANGED = [
    "p = Process(target=ok); p.start(); p.join(timeout=60); print(p.exitcode); p.close()",
    "p = Process(target=oom); p.start(); p.join(); print(p.exitcode)",
    "try: Process().join()\nexcept AssertionError as error: print(error)",
    "f = os.popen('cat; python exits.py', 'w'); f.write('a'); print(f.close())",
    AWAITED.format("shell('python exits.py | cat; exit 4')", "print(await p.wait())"),
    "print(sys.excepthook is sys.__excepthook__)",
    "threading.Thread(target=bad).start()",
    "bad()",
]


@pytest.fixture
def launch(tmp_path):
    work, tools = tmp_path / "trial" / "work", tmp_path / "bin"
    tools.mkdir()
    work.mkdir(parents=True)
    (tools / "python").symlink_to(os.path.realpath(sys.executable))

    def launch(code="pass", command="python launch.py", is_watched=True):
        launcher = LAUNCHER + "".join(f"    {line}\n" for line in code.split("\n"))
        for name, text in {**FILES, "launch.py": launcher}.items():
            (work / name).parent.mkdir(exist_ok=True)
            (work / name).write_text(text)
        trace = str(tmp_path / "trace")
        script = WITH_STARTUP + watched(command, trace, work.parent) if is_watched else command
        env = {"PATH": f"{tools}:{os.environ['PATH']}", "HOME": str(tmp_path)}
        with open(tmp_path / "log", "w") as log:
            status = start_bash(Scope("test", "node"), script, work, env, log).wait(60)
        return status, *examine(command, trace, work.parent), (tmp_path / "log").read_text()

    return launch


@pytest.mark.parametrize("code", FAILS)
def test_a_crash_that_nothing_can_have_handled_fails_the_trial(launch, code):
    status, crash, _, log = launch(code)
    assert (status, bool(crash and crash.status)) == (0, True), log
    assert "launch.py, line" in crash.command
    assert not crash.is_last


@pytest.mark.parametrize("code", DOUBTS)
def test_one_that_may_have_been_handled_is_only_noted(launch, code):
    status, crash, doubt, log = launch(code)
    assert (status, crash) == (0, None), log
    assert doubt in ("ValueError at launch.py, line 4", "ValueError at t.py, line 2")


@pytest.mark.parametrize("code", SOUND)
def test_one_that_was_heeded_or_is_a_librarys_business_is_neither(launch, code):
    *found, log = launch(code)
    assert found == [0, None, ""], log


@pytest.mark.parametrize("code", UNCHANGED)
def test_watching_changes_nothing(launch, code):
    assert launch(code)[::3] == launch(code, is_watched=False)[::3]


@pytest.mark.parametrize(
    ("command", "fails", "is_doubted"),
    [
        ("python launch.py | tee log", True, False),
        ("python launch.py || python ok.py", True, False),
        ("python launch.py || true", False, False),
        ("python t.py || python ok.py", False, False),
        ("x=$(python t.py || echo 0)", False, False),
        ('if [ "$(python t.py)" = 2 ]; then :; fi', False, False),
        ("for n in t ok; do python $n.py && break; done", False, False),
        ("zsh -fc 'python t.py; echo done'", False, True),
        ("zsh -fc 'python t.py' || python ok.py", False, False),
    ],
)
def test_the_shell_around_it_has_its_say(launch, command, fails, is_doubted):
    if "zsh" in command and not shutil.which("zsh"):
        pytest.skip("needs zsh")
    status, crash, doubt, log = launch(JOINED, command)
    assert (status, bool(crash), bool(doubt)) == (0, fails, is_doubted), log


def ranking(*trials, **keys):
    results = [
        replace(
            TrialResult.blank(),
            trial=str(n),
            state=TrialState.SUCCEEDED,
            metrics={"loss": loss},
            doubted_crash=crash,
        )
        for n, (loss, crash) in enumerate(trials)
    ]
    return Results("s", Metric("loss", **keys), results)


def test_a_trial_with_a_crashed_part_does_not_win_unasked():
    results = ranking((0.2, ""), (0.1, "ValueError at t.py, line 2"))
    assert results.best is None
    assert "t.py, line 2" in results.no_winner
    assert "allow_crashes" in results.no_winner
    assert results.no_winner in results.warnings()
    assert ranking((0.2, ""), (0.1, "a"), allow_crashes=True).best.trial == "1"
    assert ranking((0.2, "b"), (0.1, "a")).best is None
    assert ranking((0.2, "a"), (0.1, "a")).best is None  # all may have died after one epoch


def test_a_crash_in_a_loser_is_a_warning():
    results = ranking((0.1, ""), (0.2, "a crash"))
    assert results.best.trial == "0"
    assert "a crash" in results.warnings()[0]
