"""The cluster's secret store, in SSM's parameters."""

from __future__ import annotations

from clustertool.providers.aws.api import Api, batches
from clustertool.providers.aws.names import parameter_path, tag_list
from clustertool.providers.cloud.secret_store import LEDGER, RESULTS, SecretStore
from clustertool.providers.cloud.spec import ClusterIdentity
from clustertool.providers.cloud.tags import resource_tags


class ParameterStore(SecretStore):
    def __init__(self, api: Api, identity: ClusterIdentity, tags: dict[str, str]) -> None:
        super().__init__("SSM", parameter_path(identity))
        self._api, self._identity, self._tags = api, identity, tags

    def _get(self, name: str) -> str | None:
        reply = self._api.attempt(
            "ssm:GetParameter",
            "ParameterNotFound",
            Name=f"{self._path}/{name}",
            WithDecryption=True,
        )
        return str(reply["Parameter"]["Value"]) if reply else None

    def _all(self) -> dict[str, str]:
        found = self._api.all(
            "ssm:GetParametersByPath",
            "Parameters",
            Path=self._path,
            Recursive=True,
            WithDecryption=True,
        )
        return {one["Name"].removeprefix(f"{self._path}/"): one["Value"] for one in found}

    def _create(self, name: str, value: str) -> bool:
        """Tags can be given only now."""
        tags = tag_list(resource_tags(self._identity, self._tags))
        fields = self._fields(name, value)
        return bool(self._api.attempt("ssm:PutParameter", "AlreadyExists", Tags=tags, **fields))

    def _replace(self, name: str, value: str) -> None:
        self._api.call("ssm:PutParameter", Overwrite=True, **self._fields(name, value))

    def _fields(self, name: str, value: str) -> dict[str, str]:
        return {
            "Name": f"{self._path}/{name}",
            "Value": value,
            "Type": "String" if name == LEDGER else "SecureString",
            # Both are free up to 4 KB. The second bills once the account has too many.
            "Tier": "Standard" if name.startswith(RESULTS) else "Intelligent-Tiering",
            "Description": self._identity.owner,  # a listing shows this, and not the tags
        }

    def _delete(self, names: list[str]) -> None:
        for batch in batches([f"{self._path}/{name}" for name in names], 10):
            self._api.call("ssm:DeleteParameters", Names=batch)
