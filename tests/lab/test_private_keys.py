"""Keys stay home. Each key here is made as the test runs, and opens nothing."""

import base64
import json
import subprocess

from tests.support.helpers import said
from tests.support.private_keys import KEY, PUTTY


def test_no_route_takes_a_key_to_a_node_unless_it_is_meant(lab, project, tmp_path):
    (host,) = lab.start()
    corpus, keys = tmp_path / "corpus", {"data": {"set": str(tmp_path / "corpus")}}
    corpus.mkdir()
    (corpus / "account.json").write_text(json.dumps({"private_key": KEY}))
    project.on(lab, **keys)
    assert "ship_keys: [set/account.json]" in said(project.fab("launch", expect=2))
    assert not host.logins()
    (corpus / "account.json").rename(tmp_path / "account.json")
    project.write("settings.txt", PUTTY)
    commit = "git init -q && git add . && git -c user.name=a -c user.email=a@b commit -qm a"
    subprocess.run(commit, shell=True, check=True)
    project.write("settings.txt", "gone")
    project.fab("launch")
    (described,) = host.home.glob(".clustertool/*/code/.git/clustertool.json")
    objects = json.loads(described.read_text())["objects"]
    assert not [kind for kind, data in objects if b"PuTTY" in base64.b64decode(data)]

    project.write("grid-search.yaml", {"command": "cat set/account.json deploy/*"})
    (tmp_path / "account.json").rename(corpus / "account.json")
    assert "account.json holds" in said(project.fab("run-grid-search", expect=2))
    keys["ship_keys"] = ["set/account.json"]
    project.on(lab, **keys)
    project.write("deploy/login", KEY)
    for words in ("sync", "launch", "run-grid-search", "put --local deploy"):
        assert "login holds a private key" in said(project.fab(*words.split(), expect=2))
    line = KEY.splitlines()[3].encode()
    assert not [p for p in host.home.rglob("*") if p.is_file() and line in p.read_bytes()]
    project.fab("put", "--local", "deploy/login")
    project.on(lab, **keys | {"ship_keys": ["set", "deploy"]})
    project.fab("run-grid-search")
    assert project.fab("logs").stdout.count("BEGIN PRIVATE KEY") == 2
