"""The providers' contract, on `local`."""

from tests.support.provider_contract import KEYS, contract


def test_local_keeps_the_contract(project, tmp_path):
    cluster = project.local(1, shared={"path": str(tmp_path / "shared")}, **KEYS)
    with contract(project, cluster, ["master", "worker-1"]):
        assert {node.address for node in cluster.nodes()} == {"127.0.0.1"}
    assert not list((tmp_path / "shared").iterdir())
