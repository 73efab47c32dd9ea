"""How a call to a cloud fails, in terms that hold for any cloud."""

from __future__ import annotations

import enum

from clustertool.errors import ClusterToolError

NEW_RESOURCE_S = 90  # for how long `NOT_KNOWN_YET` is worth another try


class Failure(enum.Enum):
    NO_CAPACITY = enum.auto()  # of that type, zone and market; another offer may work
    OVER_QUOTA = enum.auto()
    DENIED = enum.auto()
    THROTTLED = enum.auto()
    UNAVAILABLE = enum.auto()  # the cloud's own fault. The call may have had its effect.
    NO_ANSWER = enum.auto()  # so it may have had its effect too
    NOT_KNOWN_YET = enum.auto()  # it names something that may be too new for that service
    IN_USE = enum.auto()
    INVALID = enum.auto()  # the request itself, which has never had an effect
    OTHER = enum.auto()


class CloudError(ClusterToolError):
    def __init__(self, text: str, failure: Failure = Failure.OTHER, advice: str = "") -> None:
        """`advice` is shown in place of the text where a node could not be started."""
        super().__init__(text)
        self.failure, self.advice = failure, advice or text

    @property
    def is_denial(self) -> bool:
        return self.failure is Failure.DENIED

    @property
    def is_unknown_caller(self) -> bool:
        """Bad credentials, or else a region that the account has not enabled."""
        return False

    @property
    def may_pass(self) -> bool:
        return self.failure in (Failure.THROTTLED, Failure.UNAVAILABLE, Failure.NO_ANSWER)
