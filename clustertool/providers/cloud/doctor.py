"""`doctor` on a cloud: the credentials, and then the cloud's own checks or the common ones."""

from __future__ import annotations

from clustertool.config.cluster_file import ClusterConfig
from clustertool.errors import ClusterToolError
from clustertool.model.check import FAILED, OK, Check
from clustertool.providers.cloud.account import Account
from clustertool.providers.cloud.checks import Checklist, check_offers, sample_identity
from clustertool.providers.cloud.errors import CloudError, Failure
from clustertool.ssh.pool import Pool


def examine(account: Account, config: ClusterConfig, pool: Pool) -> list[Check]:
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
    return [Check("credentials", OK, caller.name), *checks]
