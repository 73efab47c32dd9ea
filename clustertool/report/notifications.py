"""What `status` says of `notify`."""

from __future__ import annotations

from clustertool.model.cluster_events import DeliveryProblem
from clustertool.model.text import counted, moment, plain


def delivery_problem_text(problem: DeliveryProblem) -> str:
    return plain(
        f"notify: {counted(problem.waiting, 'message')} not delivered to {problem.address} since "
        f"{moment(problem.since)}: {problem.cause}. To test it: fab doctor --notify"
    )
