"""Where a trial keeps what it writes through links that lead outside the workdir.

For `work/runs -> /scratch/me/runs`, the trial's own link leads to a folder of its own beside that
one. The trial's `.links.json` names each such folder, also between attempts.
"""

from __future__ import annotations

import os

from ..files import AnyPath, read_json

LINKS = ".links.json"
SHARED = ".shared.json"  # what it shares with other trials behind links, as it was at the start


def recorded_links(folder: AnyPath) -> dict[str, str]:
    """The real path of each own folder, by the path of its link in the trial's folder."""
    return dict(read_json(f"{folder}/{LINKS}") or {})


def own_links(folder: AnyPath) -> dict[str, str]:
    """Those that still lead there. A walker of the trial's files enters them, and no other link."""
    return {
        path: own
        for path, own in recorded_links(folder).items()
        if os.path.realpath(f"{folder}/{path}") == own
    }


def path_within(real_folder: str, links: dict[str, str], real_path: str) -> str | None:
    """What the trial's folder calls a file. None if it is none of the trial's."""
    for start, place in (("", real_folder), *((f"{p}/", own) for p, own in links.items())):
        if real_path.startswith(f"{place}/"):
            return start + real_path[len(place) + 1 :]
    return None
