"""EC2's two-minute notice. The watcher is a process of its own, so it needs no supervisor."""

from __future__ import annotations

import contextlib
import fcntl
import json
import time
from typing import Mapping

from .files import read_json, write_json
from .processes.table import boot_id
from .scope import Scope

POLL_S = 2.0
ANSWER_S = 2.0
STANDARD_ENDPOINT = "http://169.254.169.254"


def endpoint_in(env: Mapping[str, str]) -> str:
    """Empty if the metadata service is not to be asked."""
    is_disabled = env.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    chosen = env.get("AWS_EC2_METADATA_SERVICE_ENDPOINT")
    return chosen or ("" if is_disabled else STANDARD_ENDPOINT)


def notice_of(scope: Scope) -> str:
    """One from before the last boot is over."""
    notice = read_json(f"{scope.folder}/notice")
    return str(notice["text"]) if notice and notice["boot"] == boot_id() else ""


def watch_for_notice(scope: Scope, endpoint: str) -> None:
    """Returns at once if the node has a watcher already."""
    import http.client  # only here: it brings in OpenSSL, which every agent would carry

    mark = scope.folder / "lookout"
    with mark.open("a") as lock, contextlib.suppress(BlockingIOError):
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        while mark.exists() and not notice_of(scope):
            with contextlib.suppress(OSError, ValueError, http.client.HTTPException):
                if text := _ask(endpoint):
                    write_json(scope.folder / "notice", {"text": text, "boot": boot_id()})
                    return
            time.sleep(POLL_S)


def _ask(endpoint: str) -> str:
    lifetime = {"X-aws-ec2-metadata-token-ttl-seconds": "60"}
    token = _request(endpoint, "PUT", "api/token", lifetime)
    path = "meta-data/spot/instance-action"
    answer = token and _request(endpoint, "GET", path, {"X-aws-ec2-metadata-token": token})
    notice = json.loads(answer or "null")
    if not isinstance(notice, dict) or "action" not in notice:
        return ""
    return f"EC2 will {notice['action']} it at {notice.get('time', 'any moment')}"


def _request(endpoint: str, method: str, path: str, headers: dict[str, str]) -> str:
    """Empty unless the answer is 200. Unlike urllib, http.client takes no proxy."""
    import http.client
    import urllib.parse

    url = urllib.parse.urlsplit(endpoint if "//" in endpoint else f"http://{endpoint}")
    with contextlib.closing(http.client.HTTPConnection(url.netloc, timeout=ANSWER_S)) as service:
        service.request(method, f"{url.path.rstrip('/')}/latest/{path}", headers=headers)
        response = service.getresponse()
        return response.read().decode() if response.status == 200 else ""
