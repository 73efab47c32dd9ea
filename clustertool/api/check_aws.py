"""`check-aws`: try the library on the user's own account."""

from __future__ import annotations

import os

from clustertool.api.cluster import Cluster
from clustertool.providers.aws.check.run import AccountCheck


class AwsCheck(AccountCheck):
    """With `cluster`, a cluster file, it takes that file's region, profile, network and tags."""

    def __init__(
        self,
        region: str | None = None,
        *,
        profile: str | None = None,
        instance_type: str | None = None,
        image: str | None = None,
        cluster: str | os.PathLike[str] | None = None,
    ) -> None:
        super().__init__(Cluster, region, profile, instance_type, image, cluster)
