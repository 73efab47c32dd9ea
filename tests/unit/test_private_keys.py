"""Keys stay home. Each key here is made as the test runs, and opens nothing."""

import base64
import json
import shutil
import subprocess
import textwrap

import pytest
from cryptography.hazmat.primitives import serialization as s
from cryptography.hazmat.primitives.asymmetric import ec

from clustertool import InputError
from clustertool.config.cluster_file import read_cluster
from clustertool.nodes.ship import key_check
from clustertool.nodes.ship.file_kinds import holds_a_secret
from clustertool.nodes.ship.key_formats import key_in
from clustertool.nodes.ship.workdir import list_workdir
from clustertool.store.cluster_state import StateFolder
from tests.support.private_keys import (
    ED,
    KEY,
    LOCKED,
    NOISE,
    OLD,
    OPENSSH,
    PKCS8,
    PLAIN,
    PUTTY,
    RSA,
    pem,
    wrapped,
)

EC = ec.generate_private_key(ec.SECP256R1())


def armoured(kind, body):
    return f"-----BEGIN {kind}-----\n{body}\n-----END {kind}-----\n"


KEYS = {
    "pkcs8": KEY,
    "rsa": pem(RSA, OLD),
    "ec": pem(EC, OLD),
    "ed25519": pem(ED),
    "openssh": pem(ED, OPENSSH),
    "locked": pem(ED, PKCS8, LOCKED),
    "locked-old": pem(EC, OLD, LOCKED),
    "putty": PUTTY,
    "pgp": armoured("PGP PRIVATE KEY BLOCK", "Comment: me\n\n" + wrapped(b"\x95" + NOISE)),
}
FORMS = {
    "plain": str.encode,
    "crlf": lambda key: key.replace("\n", "\r\n").encode(),
    "utf-16": lambda key: key.encode("utf-16"),
    "json": lambda key: json.dumps({"private_key": key}).replace("/", "\\/").encode(),
    "json in .env": lambda key: f"ACCOUNT={json.dumps(json.dumps({'key': key}))}".encode(),
    "one line": lambda key: f"KEY='{' '.join(key.split())}'".encode(),
    "yaml": lambda key: f"key: |\n{textwrap.indent(key, '  ')}".encode(),
    "notebook": lambda key: json.dumps(key.splitlines(keepends=True), indent=4).encode(),
    **{f"base64+{n}": lambda key, n=n: base64.b64encode(b" " * n + key.encode()) for n in range(3)},
}
AWS_ID, AWS_SECRET = "AKIA" + "Q" * 16, wrapped(NOISE[:30])


def config_of(project, provider="ssh", **keys):
    hosts = {"hosts": ["unused"]} if provider in ("ssh", "slurm") else {}
    keys = {"name": "test", "provider": provider, **hosts, **keys}
    return read_cluster(project.write("cluster.yaml", keys))


@pytest.mark.parametrize("kind", KEYS)
def test_a_whole_key_is_found_however_it_is_quoted(kind):
    assert [name for name, form in FORMS.items() if not key_in(form(KEYS[kind]))] == []
    assert holds_a_secret("notes.py", KEYS[kind].encode()), "so git's old versions stay home"


def test_binary_keys_and_aws_pairs_are_found():
    for key, form in ((RSA, OLD), (RSA, PKCS8), (EC, OLD), (EC, PKCS8), (ED, PKCS8)):
        assert key_in(key.private_bytes(s.Encoding.DER, form, PLAIN)) == "a private key"
    assert key_in(f"client('s3', '{AWS_ID}', '{AWS_SECRET}')".encode()) == "an AWS access key"


def test_a_mention_is_no_key():
    head, first, second, *_, last, foot = KEY.splitlines()
    public = RSA.public_key().public_bytes
    mentions = [
        f"START = {head!r}\nEND = {foot!r}\n{'aVeryLongNameOfSomethingInAProgram' * 9}",
        f"if line == {head!r}: {'parseTheBodyOfThisKeyAndReturnItToTheCaller ' * 9}",
        "\n".join([head, first, second, last, foot]),
        "\n".join([head, first, "...", foot]),
        armoured("PRIVATE KEY", "M" + "x" * 200),
        armoured("OPENSSH PRIVATE KEY", "<paste it here>"),
        f"https://bucket.example/a?AWSAccessKeyId={AWS_ID}&Signature={NOISE[:20].hex()}",
        public(s.Encoding.PEM, s.PublicFormat.SubjectPublicKeyInfo).decode(),
    ]
    assert [text for text in mentions if key_in(text.encode())] == []
    assert not key_in(public(s.Encoding.DER, s.PublicFormat.PKCS1))


@pytest.mark.parametrize("provider", ["ssh", "slurm", "aws"])
def test_one_rule_holds_wherever_the_nodes_are_other_machines(project, provider):
    project.write("deploy/notes.txt", KEY)
    with pytest.raises(
        InputError, match=r"(?s)notes.txt holds a private key.*\[deploy/notes.txt\]"
    ):
        list_workdir(config_of(project, provider))
    for listed in ("deploy/notes.txt", "./deploy/", "*.txt"):
        assert list_workdir(config_of(project, provider, ship_keys=[listed]))
    assert list_workdir(config_of(project, "local"))


@pytest.mark.parametrize(
    ("name", "text", "is_refused"),
    [
        ("test.pem", KEY, True),
        ("latest/key", KEY, True),
        ("test_run/key", KEY, True),
        ("test_upload.py", KEY, True),
        ("big.ipynb", " " * (2 * key_check.CHUNK_BYTES - 900) + KEY, True),
        (".env", f"AWS_ACCESS_KEY_ID={AWS_ID}", True),
        (".env.example", 'KEY="-----BEGIN PRIVATE KEY-----\\n...\\n"', False),
        ("tests/certs/server.key", KEY, False),
        ("vendor/lib/testdata/a", KEY, False),
        ("system_tests/a.json", KEY, False),
    ],
    ids=lambda value: str(value)[:22].strip(),
)
def test_fixtures_and_samples_are_shipped(project, name, text, is_refused):
    (project.write(name, "")).write_text(text)
    if is_refused:
        with pytest.raises(InputError, match=f"{name} holds"):
            list_workdir(config_of(project))
        project.write(".gitignore", name)
    assert (name in [entry.path for entry in list_workdir(config_of(project))]) != is_refused


def test_a_test_that_git_tracks_is_a_fixture_and_a_link_to_a_real_key_is_none(project, tmp_path):
    project.write("pkg/login_test.py", KEY)
    subprocess.run("git init -q && git add pkg", shell=True, check=True)
    assert list_workdir(config_of(project))
    (tmp_path / "id").write_text(KEY)
    (project.write("tests/a", "").parent / "key").symlink_to(tmp_path / "id")
    with pytest.raises(InputError, match="tests/key holds"):
        list_workdir(config_of(project))


def test_a_folder_above_a_linked_key_does_not_make_it_a_fixture(project):
    project.write("../library/tests/key", KEY)
    (project.folder / "vendored").symlink_to("../library")
    assert list_workdir(config_of(project))
    (project.folder / "login").symlink_to(project.write("../home/test/.ssh/id_rsa", KEY))
    with pytest.raises(InputError, match="login holds"):
        list_workdir(config_of(project))


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
def test_an_archive_is_looked_into(project, tmp_path, kind):
    (tmp_path / "old/tests").mkdir(parents=True)
    (tmp_path / "old/tests/key").write_text(KEY)
    project.write("torn.zip", "PK")
    shutil.make_archive("backup", kind, tmp_path / "old")
    assert list_workdir(config_of(project))
    (tmp_path / "old/login").write_text(KEY)
    shutil.make_archive("backup", kind, tmp_path / "old")
    with pytest.raises(InputError, match=r"holds a private key, in (\./)?login"):
        list_workdir(config_of(project))


def test_only_files_that_have_changed_are_read_again(project, monkeypatch):
    config, notes = config_of(project), project.write("notes", " " * len(KEY))
    StateFolder.of("test").read_or_create(config)
    monkeypatch.setattr(key_check, "SETTLED_S", -60)
    list_workdir(config)
    read, scan = [], key_check._scan
    monkeypatch.setattr(key_check, "_scan", lambda root, p: read.append(p) or scan(root, p))
    notes.write_text(KEY + "\n")
    for _ in range(2):
        with pytest.raises(InputError):
            list_workdir(config)
    assert read == ["notes", "notes"]
