"""A cluster belongs to the project folder that launched it."""

from msgspec.structs import replace

from clustertool.store.cluster_state import Deployment
from clustertool.store.origin import origin_of
from clustertool.store.ownership import other_owner
from tests.support.project_copies import config_in


def test_whose_a_cluster_is(tmp_path):
    home, other, link = tmp_path / "project", tmp_path / "other", tmp_path / "link"
    home.mkdir()
    other.mkdir()
    link.symlink_to(home)
    seen = Deployment(id="1", config=config_in(link))
    by_earlier_release = replace(seen, launched=True)
    stopped = replace(seen, origin=origin_of(seen.config))
    assert other_owner(seen, config_in(other)) is None
    for known in (by_earlier_release, stopped):
        assert other_owner(known, config_in(other)) == str(home)
        assert other_owner(known, config_in(home, "renamed.yaml")) is None
        assert other_owner(known, config_in(link)) is None
    link.unlink()
    link.symlink_to(other)
    assert other_owner(stopped, config_in(link)) == str(home)
