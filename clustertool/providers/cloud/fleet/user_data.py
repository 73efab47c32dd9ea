"""What an instance is told to do at boot. It holds no secret that outlasts the first login."""

from __future__ import annotations

import math
import re
import textwrap

from clustertool.nodes.scripts import script

NEVER = 2**53


def user_data(
    login_user: str,
    authorized_key: str,
    host_key: str,
    orphan_after_s: float,
    deadline: float,
    bootstrap: str = "",
) -> str:
    """The instance powers off `orphan_after_s` after its boot, and by `deadline` at the latest.

    A master's successor also runs `bootstrap`, as the login user.
    """
    text = "#!/bin/bash\n" + script(
        "host_key.sh",
        "boot.sh",
        login_user=login_user,
        authorized_key=authorized_key,
        host_key=host_key,
        orphan_after_s=math.ceil(orphan_after_s),
        latest_deadline=int(min(deadline, NEVER)),
    )
    text += script("successor.sh", bootstrap=bootstrap) if bootstrap else ""
    return (
        "#cloud-config\n"
        "write_files:\n"
        "  - path: /var/lib/cloud/scripts/per-boot/clustertool.sh\n"
        "    permissions: '0700'\n"
        f"    content: {_scalar(text)}"
    )


def _scalar(text: str) -> str:
    """A readable block where YAML allows one. It would alter or refuse control characters."""
    if re.fullmatch(r"[ -~\t\n]*", text):
        return "|\n" + textwrap.indent(text, " " * 6, lambda line: line != "\n")
    escaped = text.encode("unicode_escape").decode().replace('"', '\\"')
    return f'"{escaped}"\n'
