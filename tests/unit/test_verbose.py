"""`--verbose`, and the progress of long steps."""

import json
import shlex

import pytest

from clustertool.nodes.ship.mirror import reporting
from clustertool.nodes.ship.workdir import Entry
from clustertool.ssh.logins import Keyring
from clustertool.util.trace import showing, trace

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


def test_a_large_upload_reports_each_tenth_of_what_is_left():
    stages = []
    read = reporting(lambda _: (bytes(10**6) for _ in range(40)), "uploading d", stages.append)
    assert sum(map(len, read([(Entry("f", "file", size=5 * 10**7), 10**7)]))) == 4 * 10**7
    assert stages == [f"uploading d, {n}% of 40.0 MB" for n in range(0, 100, 10)]
