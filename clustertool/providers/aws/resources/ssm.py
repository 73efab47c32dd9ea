"""What must outlive both the laptop and the master, in SSM: the key, secrets and the ledger."""

from __future__ import annotations

import base64
import os
from collections.abc import Mapping

import msgspec

from clustertool.errors import ClusterToolError
from clustertool.providers.aws.api import Api, batches
from clustertool.providers.cloud.keys import new_key
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger
from clustertool.providers.cloud.spec import ClusterIdentity

MAX_SECRET_BYTES = 6000  # 8 KB, once encoded
_SECRETS = "secrets/"
_ENCODED = "base64:"  # SSM refuses an empty value, and one that holds {{ }}


class DamagedLedgerError(ClusterToolError):
    pass


class SecretStore:
    def __init__(
        self, api: Api, identity: ClusterIdentity, tags: dict[str, str] | None = None
    ) -> None:
        self._api = api
        self._identity = identity
        self._tags = tags or {}
        self._path = identity.parameters

    def key(self) -> str | None:
        return self._get("key")

    def ensure_key(self) -> str:
        """Made first and deleted last, so that the cluster can always be found by it."""
        made = new_key()
        return self.key() or (made if self._create("key", made) else self.ensure_key())

    def ledger(self) -> Ledger | None:
        text = self._get("ledger")
        try:
            ledger = msgspec.json.decode(text, type=Ledger) if text else None
        except msgspec.DecodeError as error:
            raise DamagedLedgerError(
                f"The SSM parameter {self._path}/ledger is damaged: {error}. A running master "
                "writes it again within a minute. Otherwise: fab shutdown"
            ) from None
        if ledger and ledger.format > spend.FORMAT:
            raise ClusterToolError("A newer clustertool runs this cluster. Upgrade this one.")
        return ledger

    def essentials(self) -> tuple[str, Ledger]:
        """The key and the ledger, without which no master can act."""
        key, ledger = self.key(), self.ledger()
        if not (key and ledger):
            raise ClusterToolError("The cluster's key is gone from SSM. Run: fab shutdown")
        return key, ledger

    def write_ledger(self, ledger: Ledger, may_create: bool = False) -> None:
        text = msgspec.json.encode(ledger).decode()
        if not (may_create and self._create("ledger", text, "String")):
            self._replace("ledger", text, "String")

    def secrets(self) -> dict[str, str]:
        return {
            name.removeprefix(_SECRETS): os.fsdecode(base64.b64decode(value.removeprefix(_ENCODED)))
            for name, value in self._all().items()
            if name.startswith(_SECRETS)
        }

    def write_secrets(self, wanted: Mapping[str, str]) -> None:
        stored = self.secrets()
        for name, value in wanted.items():
            key, text = _SECRETS + name, _ENCODED + base64.b64encode(os.fsencode(value)).decode()
            if stored.get(name) != value and (name in stored or not self._create(key, text)):
                self._replace(key, text)
        self._delete([_SECRETS + name for name in stored if name not in wanted])

    def names(self) -> list[str]:
        return [f"{self._path}/{name}" for name in self._all()]

    def delete_secrets(self) -> None:
        self._delete([name for name in self._all() if name.startswith(_SECRETS)])

    def delete(self) -> None:
        self._delete(sorted(self._all(), key=lambda name: name == "key"))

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

    def _create(self, name: str, value: str, kind: str = "SecureString") -> bool:
        """False if it exists. Tags can be given only now."""
        tags = self._identity.tags(self._tags)
        fields = self._fields(name, value, kind)
        return bool(self._api.attempt("ssm:PutParameter", "AlreadyExists", Tags=tags, **fields))

    def _replace(self, name: str, value: str, kind: str = "SecureString") -> None:
        self._api.call("ssm:PutParameter", Overwrite=True, **self._fields(name, value, kind))

    def _fields(self, name: str, value: str, kind: str) -> dict[str, str]:
        return {
            "Name": f"{self._path}/{name}",
            "Value": value,
            "Type": kind,
            "Tier": "Intelligent-Tiering",  # free up to 4 KB
            "Description": self._identity.owner,  # a listing shows this, and not the tags
        }

    def _delete(self, names: list[str]) -> None:
        for batch in batches([f"{self._path}/{name}" for name in names], 10):
            self._api.call("ssm:DeleteParameters", Names=batch)
