"""Take control of a cluster that was launched from another machine, or by a colleague."""

from __future__ import annotations

from msgspec.structs import replace

from clustertool.errors import ClusterToolError, InputError
from clustertool.model.outcomes import Attached
from clustertool.providers.cloud.clusters import FoundCluster
from clustertool.providers.cloud.context import CloudContext
from clustertool.providers.cloud.repair_state import repair_state


def attach(context: CloudContext, cluster_id: str | None) -> Attached:
    account, name = context.account, context.config.name
    damaged = repair_state(context.state, account.cloud_type)
    context.check_provider()
    with context.state.locked():
        ours, others = account.find()
        searched = ", ".join(account.options.regions) or account.cloud.region
        chosen = _choose(name, searched, ours, others, cluster_id)
        if ours and ours is not chosen and ours.live and account.is_launched:
            raise InputError(
                f"This machine runs another `{name}` (id {ours.identity.id}). Shut that one down "
                "first, or attach under another CLUSTERTOOL_HOME."
            )
        account.go_to(chosen.region)
        account.bind(chosen.identity, launched=chosen.state != "storage only")
        if damaged:
            account.update_cache(is_current=False)
        context.use_master(None)
        who = chosen.identity
        attached = Attached(who.id, who.owner, chosen.region, chosen.state, len(chosen.live))
        if chosen.state != "running":
            return attached
        if not account.options.bastion:
            account.cloud.admit_this_machine(chosen.identity)
        context.survey()
        deployed = context.hosting.deployed()
        # As launched, so that a file here that differs in what cannot change is noticed.
        where = {key: getattr(deployed.config, key) for key in ("shared", "file_system", "nfs")}
        assert deployed.config.cloud
        where["cloud"] = replace(
            account.options, security_groups=deployed.config.cloud.security_groups
        )
        context.state.write(replace(context.deployment(), config=replace(context.config, **where)))
        if failure := context.hosting.refresh():
            raise failure
        return replace(attached, file_text=deployed.file_text)


def _choose(
    name: str,
    searched: str,
    ours: FoundCluster | None,
    others: list[FoundCluster],
    cluster_id: str | None,
) -> FoundCluster:
    found = [one for one in [ours, *others] if one and one.identity.id]
    if not found:
        raise ClusterToolError(
            f"There is no cluster `{name}` in {searched}. See: fab list-clusters"
        )
    if cluster_id is not None:
        fitting = [one for one in found if one.identity.id == cluster_id]
        fitting = [one for one in fitting if one is ours] or fitting  # it may have left storage
    elif ours and ours.live:
        fitting = [ours]
    else:
        fitting = [one for one in found if one.live] or ([ours] if ours else found)
    if len(fitting) != 1:
        listed = ", ".join(f"{f.identity.id} ({f.identity.owner}, {f.state})" for f in found)
        raise InputError(f"Say which `{name}` with --id. There is {listed}.")
    return fitting[0]
