"""`shutdown`: which cluster is meant, when the file and the state may differ or be broken."""

from __future__ import annotations

import contextlib
from pathlib import Path

from clustertool.errors import ClusterToolError
from clustertool.model.outcomes import ShutdownReport
from clustertool.providers import provider_for
from clustertool.providers.base import Provider
from clustertool.store.ownership import check_may_shut_down
from clustertool.util import deadline

PLAN_S = 30.0


def count_unfinished(provider: Provider, delete_storage: bool) -> int | None:
    context = _to_shut_down(provider, delete_storage).context

    def count() -> int | None:
        if not (context.config.capabilities.tags_resources or context.state.read()):
            return None  # it was never launched, or its state was lost
        context.hosting.refresh()
        with context.store() as store:
            return sum(store.unfinished().values())

    with contextlib.suppress(Exception):  # nothing may keep the shutdown back
        return deadline.within(PLAN_S, "The store", count, deadline.FILE_S)
    return None


def shut_down(
    provider: Provider, delete_storage: bool, forget: list[str], output: Path
) -> ShutdownReport:
    return _to_shut_down(provider, delete_storage).shut_down(delete_storage, forget, output)


def _to_shut_down(provider: Provider, delete_storage: bool) -> Provider:
    """The file may name another provider by now. With no state, the nodes say whose it is."""
    context, known = provider.context, None
    with contextlib.suppress(ClusterToolError, OSError):
        known = deadline.from_disk(context.state.path, context.state.read)
    check_may_shut_down(known, context.config, delete_storage)
    if not known or known.config.provider == context.config.provider:
        return provider
    if context.config.capabilities.tags_resources and not known.launched:
        return provider  # the tags may show one that was launched from elsewhere
    return provider_for(known.config, context.pool.keyring)
