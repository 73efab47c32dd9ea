"""What `launch` and `shutdown` do when this machine's state or the project's folder fails."""

import os
import threading

from msgspec.structs import replace

from clustertool.api.known_clusters import launched_from
from clustertool.store.cluster_state import Deployment, StateFolder
from clustertool.store.origin import origin_of
from clustertool.store.ownership import other_owner
from clustertool.util import deadline
from tests.support.helpers import wait_until
from tests.support.project_copies import config_in


def test_a_project_on_a_hung_disk_is_still_known_as_ours(project, tmp_path, monkeypatch):
    (link := tmp_path / "link").symlink_to(project.folder)
    config = replace(config_in(link), provider="ssh")
    known = Deployment(id="1", config=config, launched=True, origin=origin_of(config))
    state, released, real = StateFolder.of("test"), threading.Event(), os.path.realpath
    with state.locked():
        state.write(known)

    def hang(path, **options):
        if str(path) == str(link):
            assert released.wait(20), "nothing gave up on the disk"
        return real(path, **options)

    monkeypatch.setattr(os.path, "realpath", hang)
    monkeypatch.setattr(deadline, "FILE_S", 1)
    try:
        assert launched_from(config.file) == [config]
        assert other_owner(known, config) is None
        assert origin_of(config).folder == str(link)
    finally:
        released.set()
    wait_until(lambda: origin_of(config) == known.origin)
