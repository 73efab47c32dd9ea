"""What must outlive both the laptop and the master: the key, the user's secrets and the ledger."""

from __future__ import annotations

import abc
import base64
import os
from collections.abc import Mapping

import msgspec

from clustertool.errors import ClusterToolError
from clustertool.providers.cloud.keys import new_key
from clustertool.providers.cloud.master.budget import spend
from clustertool.providers.cloud.master.budget.spend import Ledger

KEY, LEDGER = "key", "ledger"
RESULTS = "results/"  # see final_results/
_SECRETS = "secrets/"
_ENCODED = "base64:"  # a store may refuse an empty value, or one that holds {{ }}


class DamagedLedgerError(ClusterToolError):
    pass


class SecretStore(abc.ABC):
    """One cluster's named texts. A cloud provides the five methods at the end."""

    def __init__(self, service: str, path: str) -> None:
        """Both are for messages. A value's full name is `path`, a slash and its name."""
        self._service, self._path = service, path

    def key(self) -> str | None:
        return self._get(KEY)

    def required_key(self) -> str:
        if not (key := self.key()):
            raise self._gone()
        return key

    def ensure_key(self) -> str:
        """Made first and deleted last, so that the cluster can always be found by it."""
        made = new_key()
        return self.key() or (made if self._create(KEY, made) else self.ensure_key())

    def ledger(self) -> Ledger | None:
        text = self._get(LEDGER)
        try:
            ledger = msgspec.json.decode(text, type=Ledger) if text else None
        except msgspec.DecodeError as error:
            raise DamagedLedgerError(
                f"The {self._service} parameter {self._path}/{LEDGER} is damaged: {error}. A "
                "running master writes it again within a minute. Otherwise: fab shutdown"
            ) from None
        if ledger and ledger.format > spend.FORMAT:
            raise ClusterToolError("A newer clustertool runs this cluster. Upgrade this one.")
        return ledger

    def essentials(self) -> tuple[str, Ledger]:
        """The key and the ledger, without which no master can act."""
        key, ledger = self.required_key(), self.ledger()
        if not ledger:
            raise self._gone()
        return key, ledger

    def write_ledger(self, ledger: Ledger, may_create: bool = False) -> None:
        text = msgspec.json.encode(ledger).decode()
        if not (may_create and self._create(LEDGER, text)):
            self._replace(LEDGER, text)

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

    def text(self, name: str) -> str | None:
        return self._get(name)

    def texts(self, prefix: str) -> dict[str, str]:
        return {name: text for name, text in self._all().items() if name.startswith(prefix)}

    def write_text(self, name: str, text: str) -> None:
        if not self._create(name, text):
            self._replace(name, text)

    def delete_texts(self, prefix: str) -> None:
        self._delete(list(self.texts(prefix)))

    def names(self) -> list[str]:
        return [f"{self._path}/{name}" for name in self._all()]

    def delete_secrets(self) -> None:
        self.delete_texts(_SECRETS)

    def delete(self) -> None:
        self._delete(sorted(self._all(), key=lambda name: name == KEY))

    def _gone(self) -> ClusterToolError:
        return ClusterToolError(
            f"The cluster's key is gone from {self._service}. Run: fab shutdown"
        )

    @abc.abstractmethod
    def _get(self, name: str) -> str | None: ...

    @abc.abstractmethod
    def _all(self) -> dict[str, str]: ...

    @abc.abstractmethod
    def _create(self, name: str, value: str) -> bool:
        """False if it exists. Of two callers at once, only one may succeed."""

    @abc.abstractmethod
    def _replace(self, name: str, value: str) -> None: ...

    @abc.abstractmethod
    def _delete(self, names: list[str]) -> None:
        """In that order."""
