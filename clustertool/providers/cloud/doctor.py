"""`doctor` on a cloud: the credentials, and then the cloud's own checks or the common ones."""

from __future__ import annotations

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError
from clustertool.model.check import FAILED, OK, WARNING, Check
from clustertool.providers.cloud.account import Account
from clustertool.providers.cloud.checks import Checklist, check_offers, sample_identity
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.providers.cloud.launch.choose_region import choice_lines, rank_regions, refusal
from clustertool.ssh.pool import Pool


def examine(account: Account, config: ClusterConfig, pool: Pool) -> list[Check]:
    try:
        regions = _check_regions(account, config) if account.options.regions else []
    except ClusterToolError as error:
        return [Check("regions", FAILED, str(error))]
    try:
        caller = account.caller
    except CloudError as error:
        name = "region" if error.failure is Failure.NO_ANSWER else "credentials"
        return [Check(name, FAILED, str(error))]
    except ClusterToolError as error:  # it has no region, or runs in another account
        return [Check("account", FAILED, str(error))]
    checks = account.cloud.examine(config, pool, lambda: account.find()[0])
    if checks is None:
        found, identity = Checklist(), sample_identity(config.name, caller)
        with found.checking("cluster file"):
            spec = account.cloud.resolve(config, identity, config.worker_count, None)
            check_offers(found, account.cloud, spec)
        checks = found.checks
    return [Check("credentials", OK, caller.name), *regions, *checks]


def _check_regions(account: Account, config: ClusterConfig) -> list[Check]:
    """It goes to the one that `launch` would use, which the other checks are then about."""
    ours, _ = account.find()
    if ours and ours.region not in account.options.regions:
        text = f"it is in {ours.region}, which `{config.provider}.region` does not list. Add it."
        return [Check("regions", FAILED, text)]
    if ours:
        return [Check("regions", OK, f"it stays in {ours.region}, with its storage")]
    ranked = rank_regions(account, config, config.worker_count)
    account.go_to(ranked[0].region)
    if ranked[0].obstacle:
        return [Check("regions", FAILED, str(refusal(ranked)))]
    result = WARNING if ranked[-1].obstacle else OK
    return [Check("regions", result, "\n".join(choice_lines(ranked)))]
