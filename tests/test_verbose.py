"""`--verbose`, and the progress of long steps."""

import json
import shlex

import pytest

from clustertool.nodes.ship.mirror import reporting
from clustertool.nodes.ship.workdir import Entry
from clustertool.ssh.logins import Keyring
from clustertool.util.trace import showing, trace
from tests.helpers import Terminal, said, wait_until

SECRET = "swordfish'marlin\"halibut"


def traced(detail):
    lines = []
    with showing(lines.append):
        trace("x", detail)
    return lines[0]


@pytest.mark.parametrize(
    "detail",
    [
        f"echo {shlex.quote(SECRET)}",
        {"lines": [f"login {json.dumps(SECRET)}"]},
        "login --api-key swordfish2 && HF_TOKEN='a marlin' run --passwd=halibut2",
        "pip install git+https://me:tuna@host/x; curl -H 'Authorization: Bearer tuna'",
        "wandb login --relogin tuna; export SECRET_KEY=tuna OPENAI_KEY=tuna DB_PASS=tuna",
        "aws configure set aws_secret_access_key tuna; sshpass -p tuna scp a b:",
        "curl -s -u me:tuna 'https://bucket/x?X-Amz-Signature=tuna' https://me:p@tuna@host",
        "curl -H 'Authorization: token tuna' -H 'X-Api-Key: tuna' -d '{\"secret\": \"tuna\"}'",
        "echo hf_tunatunatunatunatuna",
        "k='-----BEGIN OPENSSH PRIVATE KEY-----\ntuna\n-----END OPENSSH PRIVATE KEY-----'",
        {"attempt": {"env": {"A": "tuna"}}, "UserData": "tuna", "Body": b"tuna"},
        "x" * 995 + SECRET,
    ],
)
def test_no_part_of_a_secret_is_shown(detail):
    keyring = Keyring()
    keyring.secrets["S"] = SECRET
    assert not [fish for fish in ("swo", "marlin", "halibut", "tuna") if fish in traced(detail)]


def test_what_only_resembles_a_secret_is_shown():
    command = "python train.py --tokenizer gpt2 --max-tokens 64 --key=a; curl s3-us/x"
    assert traced(command) == f"x {command}"


def test_the_supervisors_work_is_traced_and_standard_output_stays_clean(lab, project, monkeypatch):
    lab.start()
    monkeypatch.setenv("PASS", SECRET)
    project.on(lab, secrets=["PASS"], env={"OTHER": "tuna"}, setup=["echo set-up-line"])
    project.write("grid-search.yaml", {"command": "echo a-trial {{n}}", "parameters": {"n": [1]}})
    direct = project.fab("run-command", "--command", f"echo {shlex.quote(SECRET)}", "--verbose")
    assert "ssh ubuntu@node1: connect to 10.77." in direct.stderr
    swept = project.fab("run-grid-search", "--json", "--verbose")
    assert json.loads(swept.stdout)[0]["state"] == "succeeded"
    errand = project.fab("run-command", "--command", "echo an-errand", "--verbose")
    everything = direct.stderr + swept.stderr + errand.stderr
    theirs = "".join(line for line in everything.splitlines() if " supervisor: ssh " in line)
    assert all(part in theirs for part in ("set-up-line", "a-trial", "an-errand", '"PASS": "***"'))
    assert not [fish for fish in ("swordfish", "marlin", "halibut", "tuna") if fish in everything]
    assert "ssh" not in project.fab("run-command", "--command", "true").stderr


def test_on_aws_the_masters_calls_are_traced_and_its_nodes_examined(cloud, project, monkeypatch):
    monkeypatch.setenv("PASS", SECRET)
    project.on_aws(1, secrets=["PASS"])
    text = project.fab("launch", "--skip-checks", "--verbose").stderr
    assert "s aws us-west-2 ec2:RunInstances" in text
    assert "supervisor: aws us-west-2 ec2:RunInstances" in text
    assert text.count("ssm:PutParameter {") == text.count('"Value": "***"') > 0
    assert not [part for part in ("swordfish", "PRIVATE KEY", "cloud-config") if part in text]
    project.write("grid-search.yaml", {"command": "python3 t.py"})
    project.write("t.py", "import absent")
    found = said(project.fab("doctor", expect=1))
    assert all(part in found for part in ("2 nodes share ~/shared", "lacks absent")), found


def test_a_terminal_shows_what_a_slow_launch_waits_for(project):
    project.local(0, setup=[f"python3 waiter.py '{project.gate}'"])
    terminal = Terminal("launch")
    terminal.expect(r"\[\d+s\] master: running setup")
    project.gate.touch()
    assert terminal.exit_status() == 0
    assert "\r\x1b[Kmaster: ready" in terminal.text


@pytest.mark.parametrize("step", ["running setup", "running activate"])
def test_a_sweep_says_which_step_of_the_set_up_it_waits_for(project, step):
    line = f"python3 waiter.py '{project.gate}'"
    cluster = project.local(0, **{step.split()[1]: line})
    sweep = cluster.submit({"command": "true"})
    wait_until(lambda: sweep.status().waiting_for == [f"master: setting up ({step})"])
    project.gate.touch()
    assert sweep.wait().ok


def test_a_large_upload_reports_each_tenth_of_what_is_left():
    stages = []
    read = reporting(lambda _: (bytes(10**6) for _ in range(40)), "uploading d", stages.append)
    assert sum(map(len, read([(Entry("f", "file", size=5 * 10**7), 10**7)]))) == 4 * 10**7
    assert stages == [f"uploading d, {n}% of 40.0 MB" for n in range(0, 100, 10)]
