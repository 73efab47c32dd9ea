"""A crash is never a success, in a command that the project's Python code starts."""

import os
import sys

import pytest

from agent.crashes.watch import find_crash, watched
from agent.scope import Scope
from agent.shell import start_bash
from agent.workspace.imports import WITH_STARTUP

FILES = {
    "t.py": "print('loss=0.1')\nraise SystemExit(3)",
    "ok.py": "print('loss=0.2')",
    "server.py": "import signal, sys\nsignal.signal(15, lambda *_: sys.exit(1))\n"
    "print(flush=True)\nsys.stdin.read()",
    "train.sh": "#!/bin/sh\npython t.py\necho done\n",
    "Makefile": "train:\n\tpython t.py | tee log\n",
    "numpy.py": "",
    "../../site-packages/library.py": "import os\ndef fit(): os.system('python t.py | cat')",
}
IMPORTS = "import os, subprocess, sys\n"
CRASHES = [
    "os.system('python t.py')",
    "os.system('python t.py | tee log')",
    "os.system('A=1 python -m t >log 2>&1')",
    "assert os.system('python t.py; echo done') == 0",
    "os.system('sh train.sh')",
    "os.system('make')",
    "def sh(line):\n    os.system(\n        line\n    )\nsh('python t.py'); sh('python ok.py')",
    "subprocess.run([sys.executable, 't.py'])",
    "subprocess.run(['bash', 'train.sh'])",
    "subprocess.run(['sh', 'train.sh'], check=True)",
    "subprocess.check_call('./train.sh', env={'PATH': os.environ['PATH']})",
    "subprocess.call(['make', 'train'])",
    "subprocess.run('python t.py |& tee log', shell=True, executable='bash', check=True)",
    "print(subprocess.check_output('python t.py | tail -1', shell=True))",
    "subprocess.Popen('python t.py | tee log', shell=True).wait()",
    "for p in [subprocess.Popen(['python', n]) for n in ('ok.py', 't.py')]: p.wait()",
    "p = subprocess.Popen(['bash', 'train.sh'], stdout=-1); p.communicate(); exit(p.returncode)",
    "import numpy; subprocess.run('python t.py | tee log', shell=True, check=True)",
    "status = os.system('cd . && python t.py')",
    "status = os.system('python t.py'); print(f'ended with {status}')",
    "done = subprocess.run(['python', 't.py'], capture_output=True); print(done.stdout)",
    "done = subprocess.run(['python', 't.py'], stdout=-1); loss = float(done.stdout[5:])",
]
SUCCESSES = [
    "os.system('yes | python ok.py; mkdir o; mkdir o')",
    "os.system('python ok.py | grep nothing')",
    "os.system('python t.py || true')",
    "if os.system('python t.py'): os.system('python ok.py')",
    "while not os.path.exists('done'):\n    os.system('python t.py'); open('done', 'w')",
    "for n in ('t', 'ok'):\n    os.system(f'python {n}.py')\n    if n == 'ok': break",
    "status = os.system('cd . && python t.py')\nif status: os.system('python ok.py')",
    "def attempt():\n    status = os.system('python t.py')\n    return status\nattempt()",
    "done = subprocess.run(['python', 't.py']); is_there = done.returncode == 0",
    "done = subprocess.run(['python', 't.py'], stdout=-1)\nif b'loss' in done.stdout: pass",
    "done = subprocess.run(['python', 't.py'], check=False)",
    "import numpy; status = os.system('python t.py')",
    "os.system('python -m absent install t.py; python -c \"import absent\" | cat')",
    "subprocess.run(['bash', 'train.sh'], check=False)",
    "try: subprocess.run(['python', 't.py'], check=True)\nexcept Exception: pass",
    "try: os.system('python t.py | cat')\nexcept Exception: pass",
    "try: float(subprocess.check_output('python t.py | cat', shell=True))\nexcept ValueError: pass",
    "p = subprocess.Popen(['python', 't.py']); p.wait(); print(p.returncode)",
    "subprocess.Popen('python t.py | cat', shell=True, stdout=-1).stdout.read()",
    "p = subprocess.Popen(['python', 'server.py'], stdin=-1, stdout=-1)\n"
    "p.stdout.readline(); p.terminate(); p.wait()",
    "import numpy; os.system('python t.py | tee log'); subprocess.run(['bash', 'train.sh'])",
    "os.system('python t.py'); import numpy",
    "sys.path.append('../../site-packages'); import library; library.fit()",
]
UNCHANGED = [
    "print(os.system('python t.py'), os.system(b'python t.py'), os.system('sh -c : ; kill $$'))",
    "os.system('python ok.py; echo \"a\\\\tb\" {1,2} $0 ${BASH_ENV-unset}')",
    "print(subprocess.run(['sh', '-c', 'cat; exit 4'], input=b'a', capture_output=True))",
    "print(subprocess.run(('python', 'ok.py'), cwd=b'.'), subprocess.call(args=['sh', '-c', ':']))",
    "print(subprocess.run(['python ok.py; echo $0', 'name'], shell=True))",
    "try: subprocess.run(['./absent.sh'])\nexcept OSError as error: print(error)",
    "try: subprocess.check_call('python t.py', shell=True)\nexcept Exception as e: print(e)",
    "p = subprocess.Popen(['sh', '-c', 'echo $$ | cat'], stdout=-1)\n"
    "print(int(p.communicate()[0]) == p.pid)",
    "import pickle; print(pickle.loads(pickle.dumps(os.system))('python ok.py'))",
    "os.putenv('A', 'b'); subprocess.run(['sh', '-c', 'echo $A'])",
    "sys.path.clear(); os.system('python ok.py')",
]


@pytest.fixture
def launch(tmp_path):
    work, tools = tmp_path / "trial" / "work", tmp_path / "bin"
    tools.mkdir()
    work.mkdir(parents=True)
    (tools / "python").symlink_to(os.path.realpath(sys.executable))

    def launch(code, command="python launch.py", is_watched=True):
        for name, text in {**FILES, "launch.py": IMPORTS + code}.items():
            (work / name).parent.mkdir(exist_ok=True)
            (work / name).write_text(text)
            (work / name).chmod(0o755)
        trace = str(tmp_path / "trace")
        script = WITH_STARTUP + watched(command, trace, work.parent) if is_watched else command
        env = {"PATH": f"{tools}:{os.environ['PATH']}"}
        with open(tmp_path / "log", "w") as log:
            status = start_bash(Scope("test", "node"), script, work, env, log).wait(60)
        return status, find_crash(command, trace, work.parent), (tmp_path / "log").read_text()

    return launch


@pytest.mark.parametrize("code", CRASHES)
def test_a_crash_under_a_launcher_is_found(launch, code):
    status, crash, log = launch(code)
    assert (status, crash and crash.status) == (0, 3), log
    assert not crash.is_last


@pytest.mark.parametrize("code", SUCCESSES)
def test_a_failure_that_python_expects_is_no_crash(launch, code):
    status, crash, log = launch(code)
    assert (status, crash) == (0, None), log


@pytest.mark.parametrize("code", UNCHANGED)
def test_watching_changes_no_call(launch, code):
    assert launch(code)[::2] == launch(code, is_watched=False)[::2]


@pytest.mark.parametrize(
    "call",
    [
        "os.system('python t.py | cat')",
        "subprocess.run(['sh', 'train.sh'])",
        "subprocess.run(['bash', '-c', 'python t.py | cat'])",
        "os.environ.pop('SHLVL'); subprocess.run('python t.py | cat', shell=True)",
    ],
)
def test_under_sshd_a_launchers_shell_reads_no_bashrc(launch, call, tmp_path, monkeypatch):
    (tmp_path / ".bashrc").write_text("echo activating another environment")
    for name, value in {"HOME": tmp_path, "SSH_CLIENT": "127.0.0.1 1 22", "SHLVL": 0}.items():
        monkeypatch.setenv(name, str(value))
    _, crash, log = launch(call)
    assert "activating" not in log
    assert crash, log


@pytest.mark.parametrize(
    ("command", "named"),
    [
        ("python launch.py | tee log", "`python t.py` (launch.py, line 2)"),
        ("env python launch.py", "`python t.py` (launch.py, line 2)"),
        ("python launch.py || true", None),
        ("bash -c 'python launch.py' || true", None),
    ],
)
def test_the_shell_around_a_launcher_has_its_say(launch, command, named):
    crash = launch("os.system('python t.py | cat')", command)[1]
    assert (crash and crash.command) == named
