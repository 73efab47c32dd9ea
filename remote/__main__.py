"""Entry point of the agent's folder on a node: `python3 FOLDER MODE CLUSTER NODE`."""

from __future__ import annotations

import contextlib
import os
from importlib.machinery import SourceFileLoader
from types import CodeType

_get_code = SourceFileLoader.get_code


def _get_code_despite_damage(loader: SourceFileLoader, fullname: str) -> CodeType | None:
    """On a full disk Python keeps a .pyc that it wrote only in part, and fails on it ever after."""
    try:
        return _get_code(loader, fullname)
    except (EOFError, ValueError):
        from importlib.util import cache_from_source

        with contextlib.suppress(OSError):
            os.unlink(cache_from_source(loader.path))
        return compile(loader.get_data(loader.path), loader.path, "exec", dont_inherit=True)


if __name__ == "__main__":
    SourceFileLoader.get_code = _get_code_despite_damage  # type: ignore[method-assign,assignment]
    from agent.main import main

    main()
