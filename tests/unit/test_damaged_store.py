"""A damaged store gets a message."""

import pytest

from clustertool.errors import DamagedStoreError
from clustertool.store.records import opened
from tests.support.damaged_store import DAMAGES
from tests.support.scheduler_rig import Rig


@pytest.mark.parametrize("damage", DAMAGES)
def test_each_damage_is_named_with_the_way_back(tmp_path, damage):
    rig = Rig(path := tmp_path / "store.sqlite", a=1)
    rig.submit(2)
    rig.store.commit()
    rig.store.close()
    DAMAGES[damage](path)
    with pytest.raises(DamagedStoreError, match="fab attach"), opened(path) as store:
        store.scheduler_state(0)
