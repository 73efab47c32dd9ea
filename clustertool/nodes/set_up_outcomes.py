"""How set-up ended on each rented instance, so that one that can take no trials stops billing."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator

from msgspec import Struct

from clustertool.errors import ClusterToolError, NeedsLaunchError, UnreachableError
from clustertool.model.node import Inspection, Node
from clustertool.util.fanout import InterruptedWorkError

LOOKS = 3  # a driver that has just been loaded can be slow to answer


class MissingGpusError(NeedsLaunchError):
    pass


class SetUpFailure(Struct, frozen=True):
    why: str
    since: float
    lacks_gpus: bool = False
    code: str = ""  # of the error


class SetUpOutcomes:
    def __init__(self) -> None:
        self.failures: dict[str, SetUpFailure] = {}  # by instance
        self.passed: dict[str, Node] = {}

    @contextlib.contextmanager
    def watching(self, node: Node, inspect: Callable[[], Inspection]) -> Iterator[None]:
        """Around a set-up. The GPUs are counted after it, since it may install their driver."""
        key = node.instance.id if node.instance else ""
        self.failures.pop(key, None)
        try:
            yield
            if node.expected_gpus and key not in self.passed:
                _check_gpus(node, inspect)
        except (UnreachableError, InterruptedWorkError):
            raise
        except ClusterToolError as error:
            if key:
                lacks_gpus = isinstance(error, MissingGpusError)
                self.failures[key] = SetUpFailure(str(error), time.time(), lacks_gpus, error.code)
            raise
        if key:
            self.passed[key] = node

    def proven_types(self) -> frozenset[str]:
        """Those on which a worker has been set up."""
        nodes = list(self.passed.values())
        return frozenset(node.instance.type for node in nodes if node.instance and node.rank)


def _check_gpus(node: Node, inspect: Callable[[], Inspection]) -> None:
    for _ in range(LOOKS):
        if not (seen := inspect()).gpu_error:
            break
    if node.instance and len(seen.gpus) < node.expected_gpus:
        raise MissingGpusError(
            f"it sees {len(seen.gpus)} of the {node.expected_gpus} GPUs of a {node.instance.type} "
            f"({seen.gpu_error or 'no working driver was found for the rest'}). Choose an "
            "`aws.image` with a driver for that type, or install one in `setup`, then: fab launch"
        )
