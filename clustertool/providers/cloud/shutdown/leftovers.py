"""What one pass of removal has left, and whether waiting would help."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from clustertool.providers.cloud.errors import CloudError, Failure


class Leftovers:
    def __init__(self) -> None:
        self.causes: dict[str, str] = {}  # by the resource's name
        self.is_moving = False  # something is on its way out, and only needs time
        self.is_in_use = False  # something was refused, for a reason that may pass

    def going(self, names: list[str], text: str) -> None:
        """These are on their way out. They count until a later pass no longer finds them."""
        self.causes |= dict.fromkeys(names, text)
        self.is_moving |= bool(names)

    @contextlib.contextmanager
    def noting(self, name: str, may_be_denied: bool = False) -> Iterator[None]:
        """One failure must not spare the rest."""
        try:
            yield
        except CloudError as error:
            if not (may_be_denied and error.is_denial):
                self.causes[name] = str(error)
                self.is_in_use |= error.failure is Failure.IN_USE or error.may_pass
