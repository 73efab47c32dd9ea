"""A refusal that comes before the memory is spent."""

import contextlib
import resource
import sys

import psutil
import pytest

from clustertool import InputError

SPARE_BYTES = 150 << 20


@contextlib.contextmanager
def refused(words):
    """With little memory to spare, so that a refusal which comes late is a MemoryError."""
    before = resource.getrlimit(resource.RLIMIT_AS)
    if sys.platform == "linux":
        most = psutil.Process().memory_info().vms + SPARE_BYTES
        resource.setrlimit(resource.RLIMIT_AS, (most, before[1]))
    try:
        with pytest.raises(InputError) as refusal:
            yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
    assert words in str(refusal.value)
    assert len(str(refusal.value)) < 400
