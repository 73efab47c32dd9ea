"""What `fab` asks of a supervisor on a node, beyond what it asks of any, and why it may fail to."""

from __future__ import annotations

from clustertool.model.sweeps import Code
from clustertool.store.cluster_state import Deployment
from clustertool.store.replica import Page, Position
from clustertool.supervisor.client import NotLaunchedError
from clustertool.supervisor.protocol import Message, Reply


class Deploy(Message[None]):
    """Its files have been sent. Agents that are ready stay, unless the cluster file has changed."""

    deployment: Deployment


class GetDeployment(Message[Deployment]):
    pass


class GetRows(Message[Page]):
    after: Position


class GetBucketVersion(Message[str]):
    url: str


class ExpectWork(Message[str]):
    """A submission is on its way, so do not shut down yet. The reply is the code's fingerprint."""


class SetCode(Message[None]):
    """What a node gets when it is next set up. The snapshot has been sent."""

    code: Code


class SetSecrets(Message[str]):
    """Keep these in place of any others, outside `shared`. The reply is their file's path."""

    secrets: dict[str, str]
    shared: str | None = None


class GetSecrets(Message[dict[str, str]]):
    pass


Query = GetDeployment | GetRows | GetBucketVersion
ToOwnHost = ExpectWork | SetCode | SetSecrets | GetSecrets  # a cloud's master takes none of these


class NoMasterError(NotLaunchedError):
    """It is certain that there is none."""


class NoAnswerError(NotLaunchedError):
    """There may be one, but its supervisor cannot be reached."""


class NotDeployedError(NoAnswerError):
    code = "not_deployed"

    def __init__(self, cause: str = "") -> None:
        cause = cause or "The master is up, but `launch` did not get to its end."
        super().__init__(f"{cause} Run: fab launch")


class HandoverError(NoAnswerError):
    """There is none at work, but one is on its way, with no help from here."""

    code = "handover"

    def __init__(self, stage: str) -> None:
        super().__init__(f"{_taking_over(stage)}\nSweeps go on by themselves in a few minutes.")
        self.stage = stage


def handover_refusal(stage: str) -> Reply:
    """The first release finds the stage in these words, so they must stay as they are."""
    return Reply(stage, _taking_over(stage), HandoverError.code)


def _taking_over(stage: str) -> str:
    return f"A new master is taking over: {stage}."
