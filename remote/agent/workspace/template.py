"""What a sweep's trials start from: a snapshot, links to the data, and whatever `before` added.

Its seal, TEMPLATE.json, lists all of it, and says that it is finished.
"""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from .. import AgentError
from ..files import locked, make_private, node_path, read_json, refresh, require_mount, write_json
from ..scope import Scope
from ..transfer import repository
from ..trial_folder.listing import Listing, is_unchanged, list_tree
from .copy_files import SMALL_BYTES
from .own_folders import claim_folder
from .setup import run_before

if TYPE_CHECKING:
    from ..protocol import CheckTemplate, FinishTemplate

OUTSIDE = "outside"  # marks a link to a folder that is not the cluster's
OPTIONAL = "optional"  # and one of those that a node may do without
DATA = "uploaded"  # marks a link to a folder of `data` in which a trial could save

# Only what would be slow to copy for each trial is linked, and read-only. Any other large file may
# be written over, like last week's model.pt.
_BULK = re.compile(
    r"(^|/)(data|datasets?)/|\.(so|zip|tgz|gz|bz2|xz|zst|parquet|arrow|tfrecords?|mp4|wav|flac)$",
    re.IGNORECASE,
)
_COPY_BULK_BYTES = 32 << 20  # of all such files together
_COPY_MOST_BYTES = 2 << 30
_ENVIRONMENT_SIGNS = ("/pyvenv.cfg", "/conda-meta")


def unseal_if_damaged(scope: Scope, request: CheckTemplate) -> bool:
    """True if the template is ready. If not, it must be received and finished."""
    require_mount(request["mount"])
    root = node_path(request["template"])
    claim_folder(storage_of(root))
    with locked(root):
        refresh(root.parent)
        listing = read_json(seal_of(root))
        if listing is not None and all(is_unchanged(root, *row[:4]) for row in listing):
            outside_targets(root, listing)  # another node may have made it
            return True
        seal_of(root).unlink(missing_ok=True)
        return False


def finish_template(scope: Scope, request: FinishTemplate) -> None:
    work, data, before = request["work"], request["data"], request["before"]
    root = node_path(request["template"])
    with locked(root):
        refresh(root.parent)
        if seal_of(root).exists():
            outside_targets(root, read_json(seal_of(root)) or [])
            return
        (root / work).mkdir(parents=True, exist_ok=True)
        optional = {p: to for p, to in request["optional_links"].items() if os.path.isdir(to)}
        added = {**_environments_in(node_path(request["code"])), **data}
        for path, source in {**optional, **added}.items():
            _add_link(root, work, path, source)
        repository.exclude(root / work, list(added))
        make_private(scope.folder)
        shipped = {row[0] for row in list_tree(root) if row[1] == "link"} if before else None
        run_before(scope, before, root, work, request["copies"], request["shell"])
        listing = list(list_tree(root))
        ours = {os.path.normpath(f"{work}/{path}") for path in added}
        in_environments = tuple(f"{path}/" for path in environments_of(listing))
        for row in (row for row in listing if row[1] == "link" and row[0] not in ours):
            is_shipped = shipped is None or row[0] in shipped
            is_its_own = not row[0].startswith(in_environments)
            if is_its_own and _leads_outside(scope, root / row[0], is_shipped):
                row += [OUTSIDE] + [OPTIONAL] * (row[0][len(work) + 1 :] in optional)
        shared = {os.path.normpath(f"{work}/{p}") for p, to in data.items() if _is_shared(to, root)}
        for row in (row for row in listing if row[0] in shared and row[1] == "link"):
            row.append(DATA)
        outside_targets(root, listing)
        for path in bulk_of(listing):
            (root / path).chmod((root / path).stat().st_mode & 0o555)
        write_json(seal_of(root), listing)


def seal_of(template: Path) -> Path:
    return Path(f"{template}.json")


def storage_of(template: Path) -> Path:
    return template.parent.parent


def bulk_of(listing: Listing) -> set[str]:
    """The files that trials share. The smallest data sets are still copied."""
    large = sorted((row[2], row[0]) for row in listing if row[2] > SMALL_BYTES)
    bulk, room = set(), _COPY_BULK_BYTES
    for size, path in large:
        room -= size if _BULK.search(path) else 0
        if size > _COPY_MOST_BYTES or (room < 0 and _BULK.search(path)):
            bulk.add(path)
    return bulk


def environments_of(listing: Listing) -> set[str]:
    """Those that `before` made."""
    signs = (row[0] for row in listing if row[0].endswith(_ENVIRONMENT_SIGNS))
    return {path for path in map(os.path.dirname, signs) if os.path.basename(path) != "work"}


def outside_targets(template: Path, listing: Listing) -> dict[str, str]:
    """Where each such link leads. It is an error if this node lacks one that is needed."""
    targets = {}
    for path, *marks in (row for row in listing if OUTSIDE in row[4:]):
        target = os.readlink(template / path)
        if os.path.exists(target):
            targets[path] = target
        elif OPTIONAL not in marks:
            raise AgentError(
                f"{target}, where the link `{path.partition('work/')[2]}` leads, does not exist "
                "on this node. Create it under `setup`, or name the link in .gitignore"
            )
    return targets


def data_targets(template: Path, listing: Listing) -> dict[str, str]:
    return {row[0]: os.readlink(template / row[0]) for row in listing if DATA in row[4:]}


def _is_shared(source: str, template: Path) -> bool:
    """Not one that holds the trials' own folders, where every save would seem to be in it."""
    folder = node_path(source).resolve()
    is_open = node_path(source).parent.name == "data-links" or os.access(folder, os.W_OK)
    return is_open and folder.is_dir() and folder not in template.resolve().parents


def _leads_outside(scope: Scope, link: Path, is_shipped: bool) -> bool:
    """A link of `before` to nowhere is its own business."""
    target = os.readlink(link)
    is_folder = os.path.isdir(link) or (is_shipped and not os.path.exists(link))
    return is_folder and os.path.isabs(target) and scope.cluster not in target.split("/")


def _add_link(root: Path, work: str, path: str, source: str) -> None:
    link = Path(os.path.normpath(root / work / path))
    if root.resolve() not in (link.parent.resolve() / link.name).parents:
        raise AgentError(f"the `data` path {path} lies behind a link, outside the trial")
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(node_path(source))


def _environments_in(code: Path) -> dict[str, str]:
    """Those that `setup` made, so that `source .venv/bin/activate` works in a trial too."""
    signs = [*code.glob("*/pyvenv.cfg"), *code.glob("*/conda-meta")]
    return {sign.parent.name: str(sign.parent) for sign in signs}
