"""The wheel, built from the sdist, and installed where the checkout cannot be seen."""

import hashlib
import sys

import pytest

from tests.support.helpers import said
from tests.support.wheel import run


@pytest.mark.timeout(900)
def test_it_installs_its_supervisor_on_an_aws_master(cloud, installed, project):
    cloud.caches_pip = False
    project.on_aws(workers=0)
    project.fab("launch", "--skip-checks")
    assert [row["metrics"]["score"] for row in project.json("run-grid-search")] == [2, 1]
    project.fab("shutdown")


def test_the_core_alone_takes_the_credentials_of_aws_login(cloud, installed, project, monkeypatch):
    session = "arn:aws:iam::123456789012:user/bob"
    keys = {"accessKeyId": "LAB-bob", "secretAccessKey": "x", "sessionToken": "x"}
    keys |= {"accountId": "123456789012", "expiresAt": "2999-01-01T00:00:00Z"}
    token = {"accessToken": keys, "refreshToken": "x", "dpopKey": "x", "clientId": "x"}
    cached = project.write(f"login/{hashlib.sha256(session.encode()).hexdigest()}.json", token)
    config = project.write("login/config", f"[default]\nlogin_session = {session}\n")
    monkeypatch.setenv("AWS_LOGIN_CACHE_DIRECTORY", str(cached.parent))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    project.fab("list-clusters")
    assert {call.caller for call in cloud.calls} == {"bob"}

    run(sys.executable, "-m", "uv", "pip", "uninstall", "--no-config", "-p", installed, "awscrt")
    text = said(project.fab("list-clusters", expect=1))
    assert "botocore[crt]" in text
    assert "AWS refused" not in text
