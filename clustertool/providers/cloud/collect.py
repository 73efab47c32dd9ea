"""Start the master alone, with no supervisor, to read the shared storage. Then stop it again."""

from __future__ import annotations

import contextlib
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from msgspec.structs import replace

from clustertool.config.cloud import Limits
from clustertool.errors import ClusterToolError
from clustertool.model.readiness import Readiness
from clustertool.nodes import nfs
from clustertool.nodes.agent import Agent
from clustertool.nodes.scripts import run_script
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.launch.stages import readiness_of
from clustertool.providers.cloud.launch.start_master import MasterLauncher
from clustertool.providers.cloud.master.backup import pending
from clustertool.providers.cloud.master.backup.archive import STORE, RefusedBackupError, open_backup
from clustertool.providers.cloud.master.backup.signers import known_signers
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.repair_state import repair_state
from clustertool.providers.cloud.shutdown.remove import remove_cluster
from clustertool.providers.save_results import save_results
from clustertool.ssh import transfer
from clustertool.ssh.commands import remote_path
from clustertool.store import replica
from clustertool.store.records import opened
from clustertool.supervisor.hosting.install import supervisor_folder
from clustertool.supervisor.hosting.on_node import errors_from_master
from clustertool.supervisor.offline import cancel_the_rest
from clustertool.supervisor.restore import catch_up_from_claims, reader_on

# The budget may be spent, and the user has asked. If we are killed, the master goes by itself.
VISIT = Limits(idle_shutdown_s=None, orphan_after_s=900)


@contextlib.contextmanager
def collecting(
    context: CloudContext, output: Path, on_change: Callable[[Readiness], None]
) -> Iterator[list[str]]:
    """Yields what could not be saved. A cluster that has a master is used as it is."""
    account, config = context.account, context.config
    repair_state(context.state, account.cloud_type)
    with context.state.locked():
        ours, _ = account.find()
        if not ours and (config.file_system == "create" or not account.cache):
            raise ClusterToolError(f"`{config.name}` has no storage in {account.cloud.region}.")
        is_cleared = not (ours and ours.has_more)
        identity = account.identity_for(ours)
        account.bind(identity, launched=not is_cleared)
        context.use_master(None)
        before = account.secret_store.ledger()
        if before and before.is_visit:  # an earlier visit was killed; its master is ours
            before = replace(before, limits=config.limits)
        elif not is_cleared and account.live_master():
            if failure := context.hosting.refresh():
                raise failure
            yield []
            return
        context.master.final.follow(before, has_master=False)  # so that it is not fetched later
        spec = replace(account.cloud.resolve(config, identity, 0, None), limits=VISIT)
        master = None
        try:
            master = MasterLauncher(context, spec, launched=not is_cleared, is_visit=True)
            machine = master.wait_for_master(
                lambda rented: on_change(readiness_of(rented, None, None))
            )
            on_change(readiness_of(master.look(), Readiness("master", "collecting", False), None))
            with master.kept_alive(machine), errors_from_master():
                agent = context.hosting.master_agent()
                nfs.mount(agent.link, context.deployment(), agent.node, may_cover=True)
                context.visited, context.hosting.is_replica_frozen = [agent.node], True
                refusal = _copy_backup(context, agent)
                is_quiet = not (ours and any(machine.rank for machine in ours.live))
                _catch_up_with_the_trials(context, agent, before, is_quiet)
                unsaved = [refusal] if refusal else []
                if not refusal:
                    context.master.final.discard()
                save_results(context, context.visited, output, unsaved)
                account.update_cache(is_current=is_quiet and not unsaved)
                yield unsaved
        finally:
            context.visited, context.hosting.is_replica_frozen = [], False
            context.use_master(None)
            _stop_again(context, master, before, is_cleared)


def _stop_again(
    context: CloudContext,
    master: MasterLauncher | None,
    before: Ledger | None,
    is_cleared: bool,
) -> None:
    account = context.account
    ledger = None
    with contextlib.suppress(ClusterToolError):  # that must not keep the master running
        ledger = account.secret_store.ledger()
    if ledger and ledger.heard_at > (before.heard_at if before else 0):
        account.bind(account.identity, launched=True)  # someone has launched on that master since
        return
    unconfirmed = {"master": f"{account.terms.compute} does not confirm its end"}
    left = unconfirmed if master and not master.end_master() else {}
    account.update_cache(master=None)
    if is_cleared:
        assert account.cache
        spec, tracker = account.cache.spec, account.tracker()
        left, _ = remove_cluster(
            account.cloud, account.identity, context.config, spec, tracker, False
        )
        if not left:
            account.forget_instances()
    elif before and (after := account.secret_store.ledger()):
        account.secret_store.write_ledger(replace(after, limits=before.limits, is_visit=False))
    for name, cause in left.items():
        raise ClusterToolError(f"{name}: {cause}. Run: fab shutdown")


def _copy_backup(context: CloudContext, agent: Agent) -> str:
    """Returns why the copy here stays as it is. That may seed a master, so it is checked."""
    path = f"{supervisor_folder(context.deployment())}/{STORE}"
    if not run_script(agent.link, f"[ ! -e {remote_path(path)} ] || echo yes", "look for results"):
        return ""
    with tempfile.TemporaryDirectory() as folder:
        (copy,) = transfer.get(agent.link, path, Path(folder))
        try:
            open_backup(copy, path, known_signers(context.account))
        except RefusedBackupError as error:
            return f"Only the sweeps that this machine knows were collected. {error}"
        source = f"the backup, through {agent.node.instance}"
        replica.catch_up(context.state.store, source, lambda at: replica.page_after(copy, at))
    return ""


def _catch_up_with_the_trials(
    context: CloudContext, agent: Agent, ledger: Ledger | None, is_quiet: bool
) -> None:
    """With what happened after the last backup. `is_quiet`: no worker is left."""
    account = context.account
    assert account.cache
    account.update_cache(edits=account.cache.edits + 1)
    with opened(context.state.store) as store:
        catch_up_from_claims(store, reader_on(agent), is_over=is_quiet)
        pending.replay(store, ledger.pending if ledger else ())
        if not ledger or ledger.stopped or not ledger.supervised:
            cancel_the_rest(store)
