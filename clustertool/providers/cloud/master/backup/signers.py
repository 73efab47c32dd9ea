"""Whose signature a backup may have. `shutdown` deletes the key, and the storage outlasts it.

So the names of the last keys are kept on this machine, and in a tag of the cluster's file system.
"""

from __future__ import annotations

import contextlib

from clustertool.providers.cloud.account import Account
from clustertool.providers.cloud.errors import CloudError
from clustertool.providers.cloud.master.backup.signatures import signer_of
from clustertool.providers.cloud.tags import SIGNERS

KEPT = 7  # as many as a tag holds


def known_signers(account: Account) -> tuple[str, ...] | None:
    """None if no backup is known to have been signed, as on storage that the first release left."""
    recorded, ledger = _recorded(account), account.secret_store.ledger()
    if not (recorded or (ledger and ledger.is_backup_signed)):
        return None
    return tuple(dict.fromkeys([*recorded, signer_of(account.keys().signing_key)]))


def note_signer(account: Account) -> None:
    """The cluster's present key."""
    own = signer_of(account.keys().signing_key)
    signers = (*(one for one in _recorded(account) if one != own), own)[-KEPT:]
    account.update_cache(signers=signers)
    system, text = account.cloud.file_system(account.identity), " ".join(signers)
    if system and system.tags.get(SIGNERS) != text:
        with contextlib.suppress(CloudError):  # an older policy does not allow it
            account.cloud.tag_file_system(system.id, {SIGNERS: text})


def _recorded(account: Account) -> list[str]:
    """The latest last."""
    assert account.cache
    system = account.cloud.file_system(account.identity)
    tagged = system.tags.get(SIGNERS, "").split() if system else []
    return [*(one for one in account.cache.signers if one not in tagged), *tagged]
