"""A crash is never a success, wherever in the shell it stands.

CLUSTERTOOL_TEST_BASH names a bash to try. Each case then runs as a command and in a script.
"""

import os
import sys

import pytest

from agent.crashes.watch import Crash, find_crash, has_piped_jobs, needs_watching, watched
from agent.scope import Scope
from agent.shell import start_bash

BASH = os.environ.get("CLUSTERTOOL_TEST_BASH")
# A shell script stands in for the interpreter, which keeps these several hundred runs quick.
PYTHON = """#!/bin/dash
trap '' PIPE
case $1 in
  bad.py) echo 1; exit 3 ;;
  late.py) sleep 0.2; exit 3 ;;
  oom.py) kill -9 $$ ;;
  flaky.py) [ -e tried ] || { : >tried; exit 3; } ;;
  server.py) trap 'kill $!; exit 1' TERM; sleep 60 & : >up; wait ;;
  parent.py) bash -c 'python bad.py; true' ;;
  -c) exit 1 ;;
  jobs.py) shift; printf '%s\\n' "$@"; exit 0 ;;
  *) echo 1; exit 0 ;;
esac
"""
SERVER = "until [ -e up ]; do sleep 0.01; done"

CRASHES = [
    "python bad.py | tee log",
    "python bad.py 2>&1 | grep -v Warn | tee log",
    "python bad.py | grep nothing",
    "python bad.py; echo done",
    "python bad.py\ntouch a",
    "python ok.py\n\n# it's a comment\npython bad.py \\\n  --lr 1 \\\n  --n 2\npython ok.py",
    "python bad.py; exit 0",
    "yes | python bad.py; true",
    "python bad.py | python ok.py",
    "python bad.py | while read line; do echo $line; done",
    "python bad.py | (cat; true)",
    "python bad.py > >(tee log) 2>&1; true",
    "python bad.py --n $(echo 1); (exit 0)",
    "python bad.py; (true); true",
    "python bad.py && touch a; echo done",
    "python ok.py && python bad.py; echo done",
    "python ok.py || true; python bad.py; true",
    "false || python bad.py; true",
    "python bad.py || python bad.py; true",
    "python bad.py || { sleep 0; python bad.py; }; true",
    "python bad.py | tee log && echo done",
    "python bad.py | tee log || exit 1",
    "python bad.py | tee log || echo failed",
    "if python bad.py | tee log; then echo fine; fi",
    'python bad.py; echo "status $?"',
    "python bad.py; status=$?; echo $status",
    "(python bad.py); true",
    "(python bad.py); (python ok.py)",
    "(python bad.py) 2>&1 | tee log",
    "(cd . && python bad.py) | tee log",
    "(python bad.py | tee log)",
    "(python bad.py; true) || echo failed",
    "(python bad.py || exit 1) | tee log",
    "{ python bad.py; echo done; } | tee log",
    "{ time python bad.py; } 2>&1 | tee log",
    "time python bad.py | tee log",
    "x=$(python bad.py); true",
    "x=`python bad.py`; true",
    "x=$(python bad.py | tail -1)",
    'echo "score $(python bad.py)"',
    "for n in 1 2; do python flaky.py; done",
    "for n in 1 2; do python flaky.py && touch a; done",
    "for n in 1 2; do python bad.py && break; sleep 0; done",
    "for n in 1 2; do if python bad.py; then break; fi; done",
    "n=0; until python bad.py; do n=$((n + 1)); [ $n -lt 2 ] || break; done",
    "echo a | while read x; do python bad.py; done; true",
    "if true; then python bad.py | tee log; fi",
    "case a in b) ;; a|c) python bad.py ;; esac; true",
    "train() { python bad.py; }; train; true",
    "train() { python bad.py | tee log; }; train",
    "function train {\n python bad.py\n echo done\n}\ntrain || exit 1",
    "train() { python bad.py; true; }; train 2>&1 | tee log",
    'run() { "$@"; }; run python bad.py; true',
    "python bad.py & wait",
    "python late.py & python ok.py & wait",
    "python ok.py & python late.py & wait; true",
    "python late.py & wait $!; true",
    "python oom.py & sleep 0.2; sleep 0; wait",
    "python bad.py & sleep 0.3",
    "(python late.py) & (python ok.py) & wait",
    "(cd . && python late.py) & wait",
    "cd . && python late.py & wait",
    "train() { python late.py; }; train & wait",
    "python bad.py | tee a & sleep 0.3; wait",
    "python bad.py | tee a & python ok.py | tee b & sleep 0.3; wait",
    "python late.py | tee a & python ok.py | tee b & wait",
    "python late.py | tee a & wait $!",
    "for n in 1 2; do python late.py 2>&1 | tee $n & done; wait",
    "python bad.py & a=$!; python bad.py & wait $! || true; wait $a; true",
    f"python server.py & s=$!; python bad.py & {SERVER}; sleep 0.2; kill $s; wait",
    "python late.py | tee a & python ok.py & wait -n; wait -n; true",
    "python bad.py | tee a & python ok.py & sleep 0.3; wait",
    "python oom.py | tee log",
    "A=1 B='x y' python bad.py | tee log",
    "PY=python; $PY bad.py; true",
    '"${PY:-python}" bad.py; true',
    "$(which python) bad.py; true",
    'words=(python bad.py); "${words[@]}" | tee log',
    'line="python bad.py | tee log"; eval $line',
    'line="python bad.py"; eval "$line"; true',
    "nohup python bad.py >log; true",
    "timeout 60 env A=1 nice -n 1 python bad.py; true",
    "echo bad.py | xargs -n 1 python; true",
    "python bad.py <<EOF\ndon't (\nEOF\ntrue",
    "python3.99 bad.py; true",
    "./missing.py; true",
    "./binary; true",
    "console-script; true",
    "torchrun bad.py | tee log",
    "uv run bad.py | tee log",
    "echo 1 | xargs -n 1 sh -c 'python bad.py | tee log'",
    "for n in $(seq 2600); do :; done; (python bad.py); true",
    "bash -c 'python bad.py | tee log'",
    "bash -c 'python bad.py'; true",
    "sh -c 'python bad.py; true'",
    "set -eu; python bad.py | tee log; true",
    "set -x; python bad.py | tee log",
    "trap 'echo bye' EXIT; python bad.py | tee log",
    "trap 'echo oh' ERR; python bad.py; true",
    "trap 'echo bye' EXIT; trap - EXIT; python bad.py | tee log",
    "IFS=,; set -a; python bad.py | tee log",
    "bash <<'EOF'\npython bad.py | tee log\nEOF",
    "N=1; sh <<EOF\npython bad.py --n $N\necho \\$?\nEOF",
    "bash <<< 'python bad.py; true'",
    "python jobs.py 'python bad.py' 'python ok.py' | bash",
    "python jobs.py 'python late.py &' 'python ok.py &' wait | sh",
    "python jobs.py 'python bad.py | tee log' | head -1 | /bin/bash -x >out 2>&1",
    "python jobs.py 'python bad.py' 'python ok.py' | xargs -I {} sh -c {}; true",
    "python jobs.py 'python bad.py' 'python ok.py' | parallel -j 2; true",
    "parallel 'python {} --n 1' ::: bad.py; true",
    "shopt -s expand_aliases\nalias py='A=1 python'\npy bad.py | tee log",
    "env -i PATH=$PATH bash -c 'python bad.py | tee log'",
    "trap 'last=$BASH_COMMAND' DEBUG; python bad.py | tee log",
    "trap : DEBUG; trap - DEBUG; f() { python bad.py; true; }; f",
    "python ok.py $'a\\tb' | python bad.py $'a\\tb' | cat",
]
SUCCESSES = [
    "yes | python ok.py",
    "mkdir o; mkdir o; python ok.py",
    "python ok.py | grep nothing; true",
    "python ok.py; false; true",
    "python ok.py; (exit 3); true",
    "false; python ok.py $(echo 1); true",
    "false | false; python ok.py | while read x; do :; done",
    "false; (python ok.py); (exit 3); true",
    "false; python ok.py & wait",
    "python ok.py | grep nothing & wait",
    "python bad.py || true",
    "python bad.py || python ok.py",
    "python bad.py || echo failed; true",
    "python bad.py && echo yes || echo no",
    "python bad.py | tee log || true",
    "python flaky.py || python flaky.py",
    "python flaky.py || { sleep 0; python flaky.py; }",
    "set -o pipefail; python bad.py | tee log || python ok.py",
    "! python bad.py",
    "if python bad.py; then echo yes; fi",
    "if false; then :; elif ! python bad.py; then python ok.py; fi",
    "if python bad.py | grep -q 1; then echo yes; fi",
    'if [ "$(python bad.py)" = 2 ]; then echo yes; fi',
    "x=$(python bad.py) || x=0",
    "x=$(python bad.py || echo 0)",
    "while python bad.py; do :; done",
    "until python flaky.py; do sleep 0; done",
    "for n in 1 2 3; do python flaky.py && break; done",
    "for n in 1 2; do python bad.py && break; done; python ok.py",
    "for n in 1 2; do python bad.py || continue; done",
    "python bad.py && export FAST=1; python ok.py",
    "python -c 'import apex' && echo has it; python ok.py",
    "python bad.py; if [ $? -ne 0 ]; then python ok.py; fi",
    "python bad.py\nstatus=$?\necho $status\nif ((status)); then python ok.py; fi",
    "python bad.py; case $? in 3) python ok.py ;; esac",
    "python bad.py | tee log; [ ${PIPESTATUS[0]} = 0 ] || python ok.py",
    "(python bad.py) || true",
    "(cd . && python bad.py) || echo failed",
    "{ echo; python bad.py; } || echo failed",
    "has() { python bad.py; }; if has; then echo yes; fi",
    "has() { python bad.py || return 1; echo; }; has || echo no",
    'retry() { "$@" || "$@"; }; retry python flaky.py',
    'line="python bad.py || true"; eval $line',
    'line="python bad.py"; eval $line || echo failed',
    "python late.py & wait $! || python ok.py",
    'python late.py & a=$!; python ok.py & for p in $a $!; do wait $p || echo "$p failed"; done',
    "(cd . && python late.py) & if ! wait $!; then python ok.py; fi",
    f"python server.py & {SERVER}; python ok.py; kill $!; wait",
    f"python server.py & {SERVER}; kill %1; wait $!; true",
    f"python server.py & trap 'kill $!; wait' EXIT; {SERVER}",
    "timeout 0.05 python late.py; python ok.py",
    "timeout 5 ls missing.py; true",
    "command -v python9; which python9; pip install nothing; uv sync; python ok.py",
    "python parent.py; true",
    "trap 'false; false; true' EXIT; python ok.py",
    "trap 'false; false; true' EXIT; python ok.py || python ok.py",
    "trap 'false; false; true' EXIT; train() { python ok.py; }; train",
    "bash -c 'python bad.py' || true",
    "python jobs.py 'python bad.py || python ok.py' 'mkdir .' true | bash",
    "python jobs.py 'python bad.py' | bash || python ok.py",
    "curl() { echo 'python bad.py; true'; }; curl | sh",
    "parallel ls ::: missing; echo missing | parallel -j 2 'ls {}'; true",
    "bash <<EOF\npython bad.py\n[ \\$? = 0 ] || python ok.py\nEOF",
    "shopt -s expand_aliases\nalias py=python\npy bad.py || py ok.py",
    "shopt -s expand_aliases\nalias python=ls\npython missing; true",
    "trap 'false; true' DEBUG; python ok.py; python bad.py || python ok.py",
]
# What it prints must not depend on being watched.
UNCHANGED = [
    "false | true; echo ${PIPESTATUS[*]}; false; echo $?; echo a b; echo $_",
    "[[ ab =~ (b) ]]; python ok.py; echo ${BASH_REMATCH[1]}; RANDOM=1; python ok.py; echo $RANDOM",
    "set -e; false && true; python ok.py; python bad.py; echo never",
    "set -eu -o pipefail; python ok.py | cat & wait; python late.py & wait $!; echo never",
    "trap 'echo failed' ERR; f() { false; true; }; f; false; true",
    "set -Eeu; trap 'echo failed' ERR; f() { false; }; f",
    "f() { trap 'echo left' RETURN; g; }; g() { :; }; f",
    "trap 'echo $?' EXIT; (true); python bad.py",
    "(exit 4); echo $?; x=$(exit 5); echo $?; python late.py & wait %1; echo $?",
    "exec 2>err; trap : USR1; (while sleep 0.1; do kill -USR1 $$; done) & wait\n"
    "echo $(($? > 128)); kill $!",
    "python ok.py & wait $!; echo ${BASH_ENV-unset}; read x; echo $?",
    "sh -c 'echo \"a\\tb\" {1,2}; echo -n c; echo $0 $1' x y",
    "sh -c 'echo ${GROUPS:-4}; GROUPS=8; UID=a; RANDOM=1; echo $GROUPS $UID $RANDOM'",
    "env GROUPS=8 sh -c 'echo $GROUPS; true'",
    "sh -c 'alias say=echo\nsay a'",
    "printf '#!/bin/sh -eu\nfalse\necho never' >e.sh; chmod +x e.sh; ./e.sh; echo $?",
    "sh -c 'echo $$ >pid' & wait; [ $(cat pid) = $! ]; echo $?",
    "bash <<'EOF'\nread x\nline\npython ok.py; echo $x\nEOF",
    "printf '%s\\n' 'read x' line 'echo $x $0; wait; exit 4' | bash; echo $?",
    "{ echo 'true & wait'; seq -f '# %g' 30000; echo 'echo end'; } | sh",
    "yes 'exit 4' | bash; echo ${PIPESTATUS[1]}",
    "env -i A=1 bash -c 'echo $A $HOME ${BASH_ENV-unset}; true'; env -i ls -d /bin/sh",
    "trap 'echo \"$? $BASH_COMMAND\"' DEBUG; f() { false; }; f; x=$(echo a); echo $x $_\n"
    "python ok.py >log & wait; trap - DEBUG; echo end",
    "set -eu; trap 'last=${now-}; now=$BASH_COMMAND' DEBUG; trap 'echo $last $?' EXIT\n"
    "false || true; python bad.py",
    "set -T; trap 'echo $BASH_COMMAND' DEBUG; (echo a); trap '' DEBUG",
    "trap 'echo $BASH_COMMAND' DEBUG; python ok.py; false",
    "echo 'echo mine' >rc; export BASH_ENV=$PWD/rc; bash -c 'echo $BASH_ENV; true'",
]


@pytest.fixture
def run(tmp_path):
    work, tools = tmp_path / "trial" / "work", tmp_path / "bin"
    work.mkdir(parents=True)
    tools.mkdir()
    programs = {tools / name: PYTHON for name in ("python", "torchrun")}
    failing = (tools / "uv", tools / "pip", tools / "parallel", work / "binary")
    programs |= dict.fromkeys(failing, "#!/bin/dash\nexit 3")
    programs[tools / "console-script"] = f"#!{sys.executable} -IS\nraise SystemExit(3)"
    if BASH:
        (tools / "bash").symlink_to(BASH)

    def run(command, files=(), is_watched=True):
        for path, text in {**programs, **{work / n: t for n, t in dict(files).items()}}.items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)
        trace = str(tmp_path / "trace")
        script = watched(command, trace, work.parent) if is_watched else command
        env = {"PATH": f"{tools}:{os.environ['PATH']}"}
        with open(tmp_path / "log", "w") as log:
            shell = start_bash(
                Scope("test", "node"),
                "true\ntrue\n" + script,
                work,
                env,
                log,
                keeps_jobs=has_piped_jobs(command),
            )
            status = shell.wait(60)
        return status, find_crash(command, trace, work.parent), (tmp_path / "log").read_text()

    return run


@pytest.fixture(params=["command", "script"] if BASH else ["either"])
def run_either_way(request, run, command):
    if request.param == "command" or (request.param == "either" and len(command) % 2):
        return run
    return lambda text, **keys: run("bash train.sh", {"train.sh": text}, **keys)


@pytest.mark.parametrize("command", CRASHES)
def test_a_crash_is_found(run_either_way, command):
    _, crash, log = run_either_way(command)
    assert needs_watching(command)
    assert crash, log
    assert crash.status in (3, 123, 127, 137)
    assert "ok.py" not in crash.command
    assert "train.sh`" not in crash.command


@pytest.mark.parametrize("command", SUCCESSES)
def test_what_is_tested_or_only_a_utility_is_no_crash(run_either_way, command):
    status, crash, log = run_either_way(command)
    assert (status, crash) == (0, None), log


@pytest.mark.parametrize("command", UNCHANGED)
def test_watching_changes_nothing(run_either_way, command):
    assert run_either_way(command)[::2] == run_either_way(command, is_watched=False)[::2]


@pytest.mark.parametrize(
    ("command", "first_line"),
    [
        ("bash s/train.sh", ""),
        ("bash -x s/train.sh | tee log", ""),
        ("cd s && ./train.sh", "#!/usr/bin/env bash"),
        ("s/train.sh", "# no interpreter"),
        ("sh s/train.sh", ""),
        ("/bin/sh -u s/train.sh", ""),
        ("./s/train.sh", "#!/bin/sh"),
        ("./s/train.sh", "#!/bin/sh -ux"),
        ('"$PWD/s/train.sh"', "#!/usr/bin/env sh"),
        ("A=1 nohup sh s/train.sh & wait", ""),
        ("timeout 60 ./s/train.sh", "#!/bin/sh"),
        ("exec sh s/train.sh", ""),
        ("exec bash s/train.sh", ""),
        ("source s/train.sh", ""),
        ("set -eu; bash -u s/train.sh", ""),
        ("bash s/train.sh || echo failed", ""),
        ("bash outer.sh", ""),
        ("sh outer.sh", ""),
        ("echo 1 | xargs bash s/train.sh", ""),
        ("bash <s/train.sh", ""),
        ("sh -s a < s/train.sh", ""),
        ("cat s/train.sh | bash", ""),
        ('env -i PATH="$PATH" bash s/train.sh', ""),
        ('env - PATH="$PATH" s/train.sh', "#!/bin/sh"),
    ],
)
def test_a_crash_in_a_script_is_named_however_that_is_started(run, command, first_line):
    files = {
        "s/train.sh": f"{first_line}\ncd /\npython bad.py  --lr 1 >/dev/null\necho done\n",
        "outer.sh": "cd s\nsh train.sh\necho done\n",
    }
    status, crash, log = run(command, files)
    assert (status, crash) == (0, Crash(3, "`python bad.py --lr 1` (train.sh, line 3)", None)), log


@pytest.mark.parametrize(
    ("command", "script", "is_crash"),
    [
        ("bash x.sh || python ok.py", "set -e\npython bad.py\necho done", False),
        ("if bash x.sh; then echo yes; fi", "python bad.py || exit 1\necho done", False),
        ("bash x.sh || true", "python bad.py\necho done", False),
        ("for n in 1 2; do bash x.sh && break; done", "python flaky.py", False),
        ("false; timeout 0.1 bash x.sh; true", "false; python late.py", False),
        ("bash x.sh; true", "exit 2", True),
        ("./x.sh | tee log", "#!/bin/bash\nls missing", True),
        ("bash x.sh", "t() { python bad.py; true; }; export -f t; echo 1 | xargs bash -c t", True),
    ],
)
def test_a_scripts_caller_may_test_it(run, command, script, is_crash):
    assert bool(run(command, {"x.sh": script})[1]) == is_crash


@pytest.mark.parametrize(
    "command",
    [
        'A=1 .venv/bin/python3 t.py \\\n --lr "${V}" >log 2>&1\n',
        "A='x y' torchrun t.py",
        "true a-b",
        'echo "loss ${V}" >&2',
        "sleep 1",
    ],
)
def test_a_lone_command_that_starts_no_shell_is_not_traced(command):
    assert not needs_watching(command)


@pytest.mark.parametrize(
    "command",
    [
        "bash train.sh",
        "./train.sh",
        "./true",
        "make",
        "uv run train.sh",
        "$RUN",
        "eval $RUN",
        "echo $(./train.sh)",
        "true\n./train.sh",
        "A=1;./train.sh python t.py",
        "A='x python y' ./train.sh",
    ],
)
def test_any_other_command_is_traced(command):
    assert needs_watching(command)


MAKE_CRASHES = [
    ("make train", "train:\n\tpython bad.py | tee log"),
    ("make", "train:\n\t@python bad.py; echo done\n\t@echo next"),
    ("make", "train:\n\tfor n in 1 2; do \\\n\t  python flaky.py; \\\n\tdone"),
    ("make", "SHELL = /bin/sh\nPY = python\ntrain:\n\t$(PY) bad.py 2>&1 | tee $@.log"),
    ("make", "SHELL := /bin/bash\ntrain:\n\tpython bad.py |& tee log"),
    ("make", ".ONESHELL:\ntrain:\n\t@python bad.py\n\t@echo done"),
    ("make", ".POSIX:\n.EXPORT_ALL_VARIABLES:\ntrain:\n\tpython bad.py | tee log"),
    ("make", ".SHELLFLAGS = -eu -c\ntrain:\n\tpython bad.py | tee log"),
    ("make", "train:\n\tsh train.sh"),
    ("make", "train:\n\t./train.sh"),
    ("make -j2", "all: a b\na:\n\tpython ok.py | tee a\nb:\n\tpython bad.py | tee b"),
    ("timeout 60 make -s", "all:\n\t$(MAKE) train\ntrain:\n\tpython bad.py | tee log"),
    ("make | cat", "train:\n\tpython bad.py | tee log"),
    ("make || echo failed", "train:\n\tpython bad.py | tee log"),
    ("make", "train:\n\t-$(RM) $(OLD)\n\t-python ok.py | cat\n\tpython bad.py | tee log"),
]
MAKE_SUCCESSES = [
    ("make", "train:\n\t-python bad.py\n\tyes | python ok.py"),
    ("make", "SHELL := bash\ntrain:\n\t-cd . && python bad.py"),
    ("make", "PY = python\ntrain:\n\t@-$(PY) bad.py $$HOME \\\n\t  --n $(words a) | tee $@.log"),
    ("make", "RUN = python bad.py | cat\ntrain:\n\t-$(RUN)"),
    ("make", "train:\n\t-sh train.sh"),
    ("make -i", "train:\n\tcd . && python bad.py"),
    ("make || true", "train:\n\tpython bad.py | tee log"),
    ("make || python ok.py", "train:\n\tcd . && python bad.py"),
    ("make", "train:\n\tpython bad.py || python ok.py\n\tmkdir o; mkdir o; true"),
    ("make", "GPUS = $(shell python bad.py | tail -1)\ntrain:\n\tpython ok.py $(GPUS)"),
    ("make", "SHELL = bash\nN := $(shell python bad.py | cat)\ntrain:\n\tpython ok.py $(N)"),
    ("make", "SHELL = bash\nN = $(shell python bad.py | cat)\ntrain:\n\tpython ok.py $(N)"),
    ("make", "train:\n\tpython parent.py"),
]
MAKE_UNCHANGED = [
    "a:\n\techo $(MAKEFILE_LIST) $(SHELL) $$0 $$BASH_ENV; true\n\t$(SHELL) -c 'echo b'",
    "a:\n\techo -e 'a\\tb'\n\techo \"a\\tb\" {1,2}\n\texit 4",
    ".POSIX:\na:\n\tfalse; echo never",
    "a:\n\ttrue &>log; echo $${!:+job}",
    f"a: SHELL = {sys.executable}\na:\n\tprint(1)",
    "export PATH = /nowhere\na:\n\t@echo a; echo b",
    "a:\n\t@cat /dev/null\n\t@python bad.py\n\t@echo never",
]
HIDING_SCRIPT = {"train.sh": "#!/bin/sh\npython bad.py\necho done\n"}


@pytest.mark.parametrize(("command", "makefile"), MAKE_CRASHES)
def test_a_crash_in_a_recipe_is_found(run, command, makefile):
    status, crash, log = run(command, {"Makefile": makefile, **HIDING_SCRIPT})
    assert (status, crash and crash.status) == (0, 3), log
    assert crash.command.endswith(("(a recipe of Makefile)", "(train.sh, line 2)"))


@pytest.mark.parametrize(("command", "makefile"), MAKE_SUCCESSES)
def test_what_a_makefile_allows_to_fail_is_no_crash(run, command, makefile):
    status, crash, log = run(command, {"Makefile": makefile, **HIDING_SCRIPT})
    assert (status, crash) == (0, None), log


@pytest.mark.parametrize("makefile", MAKE_UNCHANGED)
def test_watching_changes_no_recipe(run, makefile):
    files = {"Makefile": makefile}
    assert run("make", files)[::2] == run("make", files, is_watched=False)[::2]
