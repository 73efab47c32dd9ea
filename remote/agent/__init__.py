"""The node agent. It runs on Python 3.8+ with the standard library alone."""

PROTOCOL = 1
FOLDER_FORMAT = 1  # of a trial's folder, in its claims and results


class AgentError(Exception):
    """A failure whose text is meant for the user."""

    code = "agent_failed"


class NeedsLaunchError(AgentError):
    code = "needs_launch"


class TakenOverError(AgentError):
    code = "taken_over"
