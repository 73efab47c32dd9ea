"""Exit 2 and one message with the file, the line and a suggestion. Nothing is started."""

import pytest

from clustertool import InputError

AWS = "name: a\nprovider: aws\n"
LOCAL = "name: a\nprovider: local\n"
SSH = "name: a\nprovider: ssh\n"
RUN = "command: python t.py {{lr}}\nparameters: {lr: [1]}\n"


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("provider: local", 1, "Add it, as in `name: lab`"),
        ("name: a b\nprovider: local", 1, "letters, digits"),
        ("name: ../up\nprovider: local", 1, "letters, digits"),
        ("name: a\nprovider: locl", 2, "Did you mean `local`"),
        ("name: a\nprovider: slurm\nslurm: {}", 1, "`hosts` is missing"),
        (LOCAL + "limits: {budget_usd: 5}", 3, "no meaning on `local`"),
        (LOCAL + "workers: {market: spot}", 3, "no meaning on `local`"),
        (AWS + "hosts: [a]", 3, "no meaning on `aws`"),
        (AWS + "ssh: {key: ~/.ssh/id_rsa}", 3, "no meaning on `aws`"),
        (AWS + "aws: {region: us-west-2a}", 3, "a region such as"),
        (AWS + "aws: {regoin: us-west-2}", 3, "Did you mean `region`"),
        (AWS + "aws: {image: centos}", 3, "pytorch, ubuntu"),
        (AWS + "aws: {ssh_from: 203.0.113.700}", 3, "IPv4"),
        (AWS + "aws: {ssh_from: 10.0.0.0/8, security_groups: sg-1}", 3, "no effect"),
        (AWS + "aws: {bastion: -oProxyCommand=x}", 3, "a host such as"),
        (AWS + "aws: {tags: {'clustertool:id': x}}", 3, "reserved"),
        (AWS + "aws: {tags: {team: 'R&D'}}", 3, "letters, digits"),
        (AWS + "workers: {instance_types: [g5 xlarge]}", 3, "g5.xlarge"),
        (AWS + "workers: {market: reserved}", 3, "spot, on-demand"),
        (AWS + "workers: {market: on-demand, max_price: 1}", 3, "is for `market: spot`"),
        (AWS + "workers:\n  max_price: 0,60", 4, "US dollars"),
        (AWS + "workers: {count: 2, min: 3}", 3, "more than `workers.count`"),
        (AWS + "workers: {on_demand_fallback: maybe}", 3, "true, false"),
        (AWS + "workers: {count: 2001}", 3, "2,000"),
        (AWS + "limits: {budget_usd: 0}", 3, "above zero"),
        (AWS + "limits: {budget_usd: .nan}", 3, "above zero"),
        (AWS + "limits: {orphan_after: never}", 3, "a duration"),
        (AWS + "shared: {efs: fs-1, nfs: 'a:/'}", 3, "both given"),
        (AWS + "shared: {nfs: /export}", 3, "an NFS export"),
        (AWS + "shared: {path: /home/ubuntu}", 3, "a folder to mount on"),
        (AWS + "secrets: [AWS_SECRET_ACCESS_KEY]", 3, "`aws.policies`"),
        (AWS + "env: {AWS_ACCESS_KEY_ID: x}", 3, "never copied"),
        ("- a\n- b", 1, "a mapping"),
        (LOCAL + "wokers:\n  count: 1", 3, "Did you mean `workers`"),
        (LOCAL + "workers:\n  cuont: 1", 4, "Did you mean `count`"),
        (LOCAL + "workers: 3", 3, "a mapping"),
        (LOCAL + "workers: {count: -1}", 3, "a whole number from 0"),
        (LOCAL + "workers: {count: 2.5}", 3, "a whole number"),
        (LOCAL + "workers:\n\tcount: 1", 4, "spaces, not tabs"),
        (LOCAL + "slots:\u00a01\nsetup: a", 4, "Line 3 has a non-breaking space"),
        (LOCAL + "name: b", 3, "given twice"),
        (LOCAL + "activate: 'open\nslots: 1", 3, "quotes"),
        (LOCAL + "hosts: [a]", 3, "no meaning on `local`"),
        (LOCAL + "workdir: nowhere", 3, "relative to this file"),
        (LOCAL + "timeouts: {connect: soon}", 3, "such as 90, 90s, 10m"),
        (LOCAL + "setup:\n  - ok\n  - echo a: b", 5, "put it in quotes"),
        (LOCAL + "setup: echo {{nod}}", 3, "Did you mean `node`"),
        (LOCAL + "env: {A-B: 1}", 3, "letters, digits and `_`"),
        (LOCAL + "idle: {ignore: '('}", 3, "regular expression"),
        (LOCAL + "data: {/abs: 'node:/x'}", 3, "such as `data`"),
        (LOCAL + "data: {d: 'node:x'}", 3, "Start it with `/`"),
        (LOCAL + "data: {d: 'gs://bucket'}", 3, "`node:/folder`"),
        (LOCAL + "data: {d: 'node:/x', d/e: 'node:/y'}", 3, "overlaps"),
        (LOCAL + "data:\n  d: /no/such/folder", 4, "write node:/folder"),
        (LOCAL + "a: &a [*a]", 3, "refer to itself"),
        (LOCAL + "activate: !bang x", 3, "Put it in quotes"),
        (LOCAL + "activate: \x01", 3, "Remove that character"),
        (SSH + "hsots: a", 3, "Did you mean `hosts`"),
        (SSH, 1, "`hosts: [gpu1, gpu2]`"),
        (SSH + "hosts:\n  - a\n  - a", 5, "listed twice"),
        (SSH + "hosts:\n  - gpu[8-1]", 4, "like [1-4]"),
        (SSH + "hosts: 'g[1-99999999]'", 3, "more than 10,000"),
        (SSH + "hosts: [-oProxyCommand=x]", 3, "is not a host"),
        (SSH + "hosts: ['a:2']", 3, "If you mean slots"),
        (SSH + "hosts: [{host: a, gpu: 1}]", 3, "Did you mean `gpus`"),
        (SSH + "hosts: a\nssh: {key: nokey}", 4, "does not exist"),
    ],
)
def test_a_bad_cluster_file(project, text, line, advice):
    (project.folder / "cluster.yaml").write_text(text)
    with pytest.raises(InputError) as refusal:
        project.load().launch()
    assert str(refusal.value).startswith(f"cluster.yaml:{line}: ")
    assert advice in str(refusal.value)
    assert not project.state.exists()


@pytest.mark.parametrize(
    ("text", "line", "advice"),
    [
        ("", 1, "`command` is missing"),
        (RUN + "retry: 1", 3, "Did you mean `retries`"),
        ("parameters: {lr: [1]}\ncommand: python t.py {{lrr}}", 2, "Did you mean `lr`"),
        ("command: |\n  one\n  two {{trail}}", 3, "Did you mean `trial`"),
        ("command: >-\n  one\n  two\n  {{trail}}", 4, "Did you mean `trial`"),
        ("command: echo {{trial}}\n  `{{trial}}`", 2, "backticks"),
        ("command: echo it's", 1, "never closed"),
        ("command: ls\nparameters:\n  lr: 0.1, 1e-2", 3, "Write [a, b]"),
        ("command: ls\nparameters:\n  lr: [0.1 0.2]", 3, "Write [a, b]"),
        (RUN + "env:\n  LR: '{{lr}}'", 4, "VAR={{lr}}"),
        ("command: {{python}} t.py", 1, "Put quotes around"),
        ("command: ls\nparameters:\n  lr: []", 3, "a list of values"),
        ("command: ls\nparameters:\n  lr:\n", 3, "a list of values"),
        ("command: ls\nparameters:\n  lr: {min: 1}", 3, "a list of values"),
        ("command: ls\nparameters:\n  lr:\n    - 1\n    - 1", 5, "twice"),
        ("command: ls\nparameters:\n  a b: 1", 3, "cannot name a parameter"),
        ("command: ls {{a}} {{b}}\ntrials:\n  - {a: 1, b: 1}\n  - {a: 2}", 4, "lacks `b`"),
        ("command: ls\ntrials:\n  - {a: 1}\n  - {a: 1}", 4, "listed twice"),
        (RUN + "trials: [{lr: 2}]", 2, "in `trials` too"),
        (RUN + "trials: []", 3, "a list of settings"),
        (RUN + "metric: loss", 3, "{name: val_loss, goal: minimize}"),
        (RUN + "metric: {name: acc}", 3, "minimize (or maximize)"),
        (RUN + "metric: {name: acc, goal: maximise}", 3, "Did you mean `maximize`"),
        (RUN + "metric: {name: a, goal: minimize, pattern: x}", 3, "one group"),
        (RUN + "before: echo {{lr}}", 3, "is unknown"),
        (RUN + "stop_signal: TREM", 3, "Did you mean `TERM`"),
        (
            "command: ls\nparameters:\n" + "".join(f"  p{n}: [1, 2, 3, 4]\n" for n in range(30)),
            3,
            "List fewer values",
        ),
    ],
)
def test_a_bad_sweep_file(project, text, line, advice):
    (project.folder / "s.yaml").write_text(text)
    with pytest.raises(InputError) as refusal:
        project.local().submit("s.yaml")
    assert str(refusal.value).startswith(f"s.yaml:{line}: ")
    assert advice in str(refusal.value)
    assert not project.state.exists()


@pytest.mark.parametrize(
    ("words", "advice"),
    [
        ("launch --cluster nowhere.yaml", "nowhere.yaml: cannot be read"),
        ("launch --workers many", "a whole number"),
        ("launch --config s.yaml", "--cluster"),
        ("-H master launch", "takes no -H"),
        ("shutdown --dry", "has no dry run"),
        ("run-command", "--command is needed"),
        ("run-command --command ls --hosts wroker-1", "Did you mean `worker-1`"),
        ("run-command --command ls --hosts worker-[1-3]", "no node `worker-3`"),
        ("run-command --command ls --hosts 127.0.0.1", "Use their names"),
        ("run-command --command ls --hosts ,", "--hosts is empty"),
        ("run-command --command {{nod}}", "Did you mean `node`"),
        ("run-command --command ls --timeout never", "a duration"),
        ("-H master run-command --command ls --hosts worker-1", "Keep one of them"),
        ("run-grid-search", "--sweep"),
        ("run-grid-search --sweep s.yaml --set lr", "name=value"),
        ("run-grid-search --sweep s.yaml --set lr=[1", "closing ]"),
        ("run-grid-search --sweep s.yaml --hosts gpu7", "no node `gpu7`"),
        ("run-grid-search --sweep s.yaml --set lrr=1,2 --set lr=3", "Did you mean `lr`"),
        ("run-loss-curve --sweep s.yaml --per lr", "--best-of"),
        ("results", "no sweep yet"),
        ("put --local nothing", "does not exist"),
    ],
)
def test_a_bad_command_line(project, words, advice):
    project.write("s.yaml", RUN)
    done = project.fab(*words.split(), expect=2)
    assert advice in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert not project.state.exists()


def test_a_missing_secret_is_refused(project, monkeypatch):
    monkeypatch.delenv("HF_TOKEN", raising=False)
    project.local(secrets="HF_TOKEN")
    assert "HF_TOKEN, which is not set" in project.fab("launch", expect=2).stderr
    assert not project.state.exists()
