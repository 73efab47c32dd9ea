"""The `aws` provider."""

from __future__ import annotations

import os

from botocore.exceptions import BotoCoreError
from botocore.session import Session

from clustertool.providers.aws.cloud import Aws
from clustertool.providers.base import Template
from clustertool.providers.cloud.provider import CloudProvider

_CLUSTER_FILE = """\
# Spot GPUs on AWS, with PyTorch installed. Nothing is rented before `launch`.
name: {name}
provider: aws
aws: {{region: {region}}}
workers:
  count: 2
  gpu: [L4, A10G]  # any of these; more give more chances of capacity
limits: {{budget_usd: 20, idle_shutdown: 30m}}  # at either, it shuts itself down
{unless_requirements}setup: [{install}]  # once a node
# data: {{data: "s3://bucket/dataset"}}  # or a folder here; appears as ./data in every trial
"""


class AwsProvider(CloudProvider):
    cloud_type = Aws
    template = Template(_CLUSTER_FILE, uv_setup="pip install uv, uv sync")

    @classmethod
    def default_region(cls) -> str:
        try:
            chosen = os.environ.get("AWS_REGION") or Session().get_config_variable("region")
        except BotoCoreError:
            chosen = None
        return chosen or "us-west-2"


PROVIDER = AwsProvider
