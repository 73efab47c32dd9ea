"""git answers in a trial as it does by hand, and files that it tracks are shipped."""

import base64
import json
import shutil
import subprocess
from pathlib import Path

import pytest

from agent.transfer import repository
from clustertool.config.cluster_file import ClusterConfig
from clustertool.nodes.ship.file_kinds import holds_a_secret
from clustertool.nodes.ship.repositories import descriptions, without_credentials
from clustertool.nodes.ship.workdir import list_workdir, unshipped_notice

pytestmark = pytest.mark.skipif(not shutil.which("git"), reason="compares with git")

QUESTIONS = [
    "rev-parse HEAD",
    "rev-parse --short HEAD",
    "rev-parse --abbrev-ref HEAD",
    "describe",
    "describe --always --dirty",
    "describe --tags --long --dirty",
    "describe --tags --abbrev=0",
    "describe --exact-match",
    "tag --points-at HEAD",
    "log -1 --format=%H,%an,%ct,%s",
    "diff",
    "diff --cached",
    "diff HEAD --stat",
    "status --porcelain",
    "ls-files",
]


@pytest.fixture(autouse=True)
def _plain_git(monkeypatch, tmp_path):
    settings = tmp_path / "gitconfig"
    settings.write_text(
        "[user]\nname = Ada\nemail = ada@example.org\n[init]\ndefaultBranch = main\n"
        f'[protocol "file"]\nallow = always\n[core]\nexcludesFile = {tmp_path}/ignore\n'
    )
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(settings))


def sh(script, folder="."):
    done = subprocess.run(["bash", "-ec", script], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def answers(folder, questions=QUESTIONS):
    script = "".join(f"echo '$ {one}'; git {one} 2>/dev/null || echo fails\n" for one in questions)
    return sh(script, folder)


def on_a_node(folder):
    """What is shipped, as a node lays it out."""
    folder, node = Path(folder).absolute(), Path.cwd().parent / "node"
    entries = list_workdir(ClusterConfig("a", "local", str(folder)))
    node.mkdir()
    for entry in entries:
        if entry.kind == "folder":
            (node / entry.path).mkdir()
        else:
            shutil.copy(folder / entry.path, node / entry.path, follow_symlinks=False)
    for path, content in descriptions(folder, entries).items():
        (node / path).parent.mkdir()
        (node / path).write_bytes(content)
        repository.build(f"{node}/{repository.top_of(path)}", "1")
    return node


def all_that_arrived(node):
    described = json.loads((node / repository.DESCRIPTION).read_text())
    sent = b"".join(base64.b64decode(body) for _, body in described["objects"])
    stored = ["git", "--no-replace-objects", "cat-file", "--batch", "--batch-all-objects"]
    files = b"".join(path.read_bytes() for path in node.rglob("*") if path.is_file())
    return sent + subprocess.check_output(stored, cwd=node) + files


START = """
git init -q $INIT; mkdir pkg; echo 1 > pkg/a.py; echo 1 > 'b é.py'; ln -s pkg/a.py link.py
commit() { echo $1 >> pkg/a.py; git add -A; git commit -qm "step $1"; }
"""
HISTORIES = {
    "no commit": "git add pkg",
    "clean": "commit 1",
    "at a tag": "commit 1; commit 2; git tag -am x v1; git tag light",
    "after tags": "commit 1; git tag -am x v1; commit 2; commit 3; git tag light; commit 4",
    "a merge": "commit 1; git tag -am x v1; git checkout -qb side; commit 2; commit 3\n"
    "git checkout -q main; git merge -q --no-ff -m merge side",
    "detached": "commit 1; git tag v1; commit 2; commit 3; git checkout -q HEAD~1",
    "edits": "commit 1; git tag -am x v1; echo 2 >> pkg/a.py; git add pkg; echo 3 >> pkg/a.py\n"
    "rm 'b é.py'; echo 1 | tee new.py later.py; git add -N later.py; chmod +x waiter.py",
    "a rename": "commit 1; git mv pkg lib",
    "a large file": "head -c 2000000 /dev/urandom > big.bin; commit 1",
    "crlf": "git config core.autocrlf true; printf 'a\\r\\n' > dos.txt; commit 1",
    "ignored elsewhere": "commit 1; echo .idea > ../ignore; mkdir .idea; touch .idea/x",
    "a submodule": "git init -q ../lib; git -C ../lib commit -qm x --allow-empty\n"
    "git submodule -q add ../lib lib; commit 1",
}


@pytest.mark.parametrize("history", HISTORIES)
def test_git_answers_as_it_does_by_hand(project, history):
    sh(START + HISTORIES[history])
    node = on_a_node(".")
    assert answers(node) == answers(".")
    if history == "a submodule":
        assert answers(node / "lib") == answers("lib")
    if history != "no commit":
        sh("git log -p; git archive HEAD > /dev/null; git commit -qm more --allow-empty", node)


def test_a_tracked_link_is_unchanged_where_it_leads_to_a_trials_own_folder(project, tmp_path):
    (tmp_path / "runs").mkdir()
    sh(f"{START}ln -s {tmp_path}/runs runs; commit 1")
    node = on_a_node(".")
    sh(f"ln -sfn {tmp_path}/own runs", node)
    assert answers(node) == answers(".")


def test_a_repository_with_longer_hashes_and_a_linked_worktree(project):
    sh(f"INIT=--object-format=sha256{START}{HISTORIES['after tags']}; git worktree add -q ../tree")
    assert answers(on_a_node("../tree")) == answers("../tree")


def test_a_folder_of_a_repository_has_its_commit_and_nothing_of_the_rest(project):
    project.write("unannounced/plan.py", "")
    project.write(".gitignore", "*.pyc")
    sh(f"{START}{HISTORIES['after tags']}; echo 5 >> pkg/a.py")
    node = on_a_node("pkg")
    (node / "a.pyc").touch()
    questions = ["rev-parse HEAD", "describe --dirty", "diff --relative HEAD", "status -s ."]
    assert answers(node, questions) == answers("pkg", questions)
    assert b"unannounced" not in all_that_arrived(node)


def test_no_history_credential_or_content_of_a_file_that_stays_home_arrives(project):
    sh(
        START
        + """
        echo HIDDEN-history > pkg/b.py; commit HIDDEN-message; git tag -am HIDDEN-tag v1
        echo 1 > pkg/a.py; echo 2 > pkg/b.py
        for name in .env edited.csv staged.csv deleted.csv untracked.py deleted.py; do
            echo HIDDEN-$name > $name
        done
        echo 'api_key = "HIDDEN-key"' > settings.py
        commit 2; printf '.env\\n*.csv\\nuntracked.py\\ndeleted.py\\n' > .gitignore
        echo HIDDEN-more | tee -a edited.csv >> staged.csv; git add -f staged.csv
        rm deleted.*; git rm -q --cached untracked.py; echo 'api_key = None' > settings.py
        git remote add origin https://ada:HIDDEN@example.org/x.git
        git config http.extraHeader HIDDEN; git branch HIDDEN-branch
        """
    )
    node = on_a_node(".")
    assert b"HIDDEN" not in all_that_arrived(node)
    assert sh("git remote get-url origin", node) == "https://example.org/x.git\n"
    assert sh("git describe", node) == sh("git describe")
    assert "+api_key = None" in sh("git diff HEAD", node)
    assert sh("git diff --name-only", node).split() == ["deleted.csv", "deleted.py", "settings.py"]
    sh("git stash -q; git reset -q --hard; test ! -e edited.csv", node)


@pytest.mark.parametrize(
    ("url", "shipped"),
    [
        ("https://token@example.org/a.git", "https://example.org/a.git"),
        ("https://me:p@s/s@example.org/a?private_token=x", "https://example.org/a"),
        ("ssh://git:word@example.org:22/a", "ssh://git@example.org:22/a"),
        ("git@example.org:me/a.git", "git@example.org:me/a.git"),
        ("/srv/a@b.git", "/srv/a@b.git"),
        ("ext::ssh -i key example.org", ""),
    ],
)
def test_a_remote_loses_its_credentials(url, shipped):
    assert without_credentials(url) == shipped


def test_tracked_source_and_settings_are_shipped_and_the_rest_is_listed(project):
    shipped = ["env/__init__.py", "pkg/data/__init__.py", "pkg/data/deep/tiny.yaml"]
    left = {
        ".env": "A=1",
        "data/credentials.json": "{}",
        "data/large.json": "1" * 200_000,
        "data/local.yaml": "password: hunter2",
        "data/rows.csv": "1",
        "data/server.pem": "1",
    }
    for name, text in {**dict.fromkeys(shipped, "a: 1"), **left}.items():
        project.write(name, text)
    sh("git init -q; git add -A; touch pkg/data/untracked.py")
    project.write(".gitignore", "data/\nenv/\n.env\n")
    config = ClusterConfig("a", "local", str(project.folder))
    entries = list_workdir(config)
    files = {entry.path for entry in entries if entry.kind == "file"}
    assert files == {*shipped, ".gitignore", "fabfile.py", "waiter.py"}
    (notice,) = unshipped_notice(config, entries)
    assert notice.splitlines()[1:-1] == [f"  {name}" for name in left]


def test_code_that_stays_home_is_listed_before_the_data_that_does(project):
    for number in range(20):
        project.write(f"data/{number}.csv", "1")
    project.write("pkg/data/db.py", "password = 'hunter2'")
    sh("git init -q; git add -A")
    project.write(".gitignore", "data/\n")
    config = ClusterConfig("a", "local", str(project.folder))
    (notice,) = unshipped_notice(config, list_workdir(config))
    assert notice.splitlines()[1] == "  pkg/data/db.py"


@pytest.mark.parametrize(
    ("name", "text", "is_secret"),
    [
        ("env.sh", "export WANDB_API_KEY=0123abcd", True),
        ("env.sh", "export WANDB_API_KEY=$KEY", False),
        ("a.py", "os.environ['HF_TOKEN'] = 'a1b2c3d4e5f6a7b8c9'", True),
        ("a.py", "password = getpass()\ntoken = tokens[0]\npad_token = '<extra_id_0>'", False),
        ("local_settings.py", "DB_PASS = 'hunter2'", True),
        ("a.py", "first_pass = 'greedy'", False),
        ("a.json", '{"db": "postgres://me:word@host/db"}', True),
        ("a.yaml", "api_key: ${oc.env:KEY}\nsecret: null\nlabel_key: label", False),
        ("a.yaml", "image_key: observation.images.cam1\ns3_key: sets/imagenet1k/train", False),
        ("a.py", "sort_key = 'length_bucket_128'\ncache_key = 'ResNet50_224px_train'", False),
        ("a.py", "comet_key = 'aB3dE5fG7hI9jK1lM3nO5'", True),
        ("a.yaml", "app_key: 0f8fad5b-d9cb-469f-a165-70867728950e", True),
        ("a.yaml", "app_key: live_v1_9aB3dE5fG7hI9jK1", True),
        ("a.yaml", "signing_key: my_own_words_2024", True),
    ],
)
def test_what_counts_as_a_secret(name, text, is_secret):
    assert holds_a_secret(name, text.encode()) == is_secret
