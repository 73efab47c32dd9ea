"""`shutdown` stops the work whatever else is broken, and says what it could not save."""

from clustertool.providers.hosts.discovery import SeenCluster
from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import Origin, OriginRecord
from tests.support.project_copies import config_in


def test_only_the_same_machine_and_folder_make_a_cluster_ours(tmp_path):
    here = Origin("machine", "/project", "laptop")
    known = Deployment(id="1", config=config_in(tmp_path), takeovers=1)

    def found(cluster_id, origin, takeovers=0):
        return SeenCluster(cluster_id, origin and OriginRecord(origin, takeovers))

    assert found("2", Origin("machine", "/project", "dhcp-17")).is_ours(here, None)
    assert not found("2", Origin("another", "/project", "laptop")).is_ours(here, known)
    assert not found("2", Origin("machine", "/copy", "laptop")).is_ours(here, None)
    assert not found("2", None).is_ours(here, None)
    assert found("1", here, 2).is_ours(here, known)
    assert found("1", None).is_ours(here, known)
    assert found("1", Origin("machine", "/before the move"), 1).is_ours(here, known)
    assert not found("1", Origin("another", "/project"), 2).is_ours(here, known)
