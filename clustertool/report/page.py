"""The report: one HTML file that holds its data, its scripts and plotly, and loads nothing."""

from __future__ import annotations

import base64
import gzip
import hashlib
import html
import string
from pathlib import Path

import msgspec

from clustertool.report.page_data import Json

ASSETS = Path(__file__).with_name("assets")
SCRIPTS = ("common", "table", "ranking", "curves", "parameters", "timeline", "trial", "main")


def page_of(data: Json) -> str:
    from plotly.offline import get_plotlyjs

    def asset(name: str) -> str:
        return (ASSETS / name).read_text(encoding="utf-8")

    plotly = get_plotlyjs().encode()
    script = '"use strict";\n' + "\n".join(asset(f"{name}.js") for name in SCRIPTS)
    digests = (hashlib.sha256(text).digest() for text in (plotly, script.encode()))
    hashes = " ".join(f"'sha256-{base64.b64encode(digest).decode()}'" for digest in digests)
    # Whatever a value holds, the browser then runs no other script and contacts nobody.
    policy = (
        f"default-src 'none'; script-src {hashes}; style-src 'unsafe-inline'; "
        "img-src data: blob:; base-uri 'none'; form-action 'none'"
    )
    return string.Template(asset("page.html")).substitute(
        script=script,
        plotly=_packed(plotly),
        policy=policy,
        title=html.escape(data["name"]),
        style=asset("page.css"),
        data=_packed(msgspec.json.encode(data)),
    )


def _packed(data: bytes) -> str:
    """Smaller, and with no character that means anything in HTML."""
    return base64.b64encode(gzip.compress(data, compresslevel=5)).decode()
