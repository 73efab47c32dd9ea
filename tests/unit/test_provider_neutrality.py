"""Only `providers/` and `config/` may know which provider a cluster has."""

import ast

import pytest

from tests.support.helpers import ROOT

PACKAGE = ROOT / "clustertool"
NAMES = {"local", "ssh", "aws", "slurm"}
SECTIONS = {"cloud", "slurm"}  # of a cluster's config; each is None on the other providers
PUBLIC = {"base", "context", "save_results"}  # the modules of `providers/` that name none
# These exist for one provider only. Entry points choose what to wire together.
EXEMPT = ("providers/", "config/", "daemons/", "api/check_aws.py", "supervisor/executors/slurm.py")


def questions(source):
    """The lines on which it asks, or imports one provider's code."""
    return [node.lineno for node in ast.walk(ast.parse(source)) if asks(node)]


def asks(node):
    match node:
        case ast.Attribute(attr=section, value=owner) if section in SECTIONS:
            return ast.unparse(owner).endswith("config")
        case ast.Compare() | ast.MatchValue():
            return any(
                isinstance(n, ast.Constant) and n.value in NAMES for n in parts_compared(node)
            )
        case ast.ImportFrom(module=str(module)) if module.startswith("clustertool.providers."):
            return module.split(".")[2] not in PUBLIC
    return False


def parts_compared(node):
    """Not the left of `in`, which looks for a word in some text."""
    is_search = isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.In | ast.NotIn)
    return ast.walk(node.comparators[0] if is_search else node)


def test_nothing_else_asks_which_provider_it_has():
    files = {str(path.relative_to(PACKAGE)): path for path in PACKAGE.rglob("*.py")}
    assert "api/cluster.py" in files
    found = [
        f"{name}:{line}"
        for name, path in files.items()
        if not name.startswith(EXEMPT)
        for line in questions(path.read_text())
    ]
    assert not found, "Read `config.capabilities`, or add a method to `Provider`."


def test_what_the_hosts_share_asks_neither():
    for path in (PACKAGE / "providers/hosts").rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text()))
        assert not [n.lineno for n in nodes if not isinstance(n, ast.ImportFrom) and asks(n)], path


@pytest.mark.parametrize(
    "source",
    [
        "if self._config.cloud: pass",
        "poll = context.config.slurm.poll_s",
        "x = cluster.provider == 'aws'",
        "x = chosen not in ('ssh', 'slurm')",
        "match name:\n  case 'local': pass",
        "from clustertool.providers.hosts.launch import launch",
    ],
)
def test_each_way_of_asking_is_seen(source):
    assert questions(source)
