"""Dispatch. Every mode greets, then speaks JSON lines on standard input and output."""

from __future__ import annotations

import importlib
import sys

from . import PROTOCOL, AgentError
from .files import read_message, send_message
from .scope import Scope

# Each function takes the scope and a request of protocol.py.
# Imported on demand: the resident agent stays small, and a one-shot call starts quickly.
MODES = {
    "serve": ("server.start", "serve"),
    "inspect": ("node.inspection", "inspect"),
    "use": ("node.use", "find_use"),
    "kill": ("node.kill", "kill_python"),
    "clean": ("node.kill", "clean_node"),
    "halt": ("node.stop_all", "halt"),
    "survey": ("node.origins", "survey"),
    "take_over": ("node.origins", "take_over"),
    "describe": ("node.history", "describe_sweep"),
    "history": ("node.history", "read_history"),
    "receive": ("transfer.receive", "receive"),
    "patch": ("transfer.receive", "take_patch"),
    "copy": ("transfer.receive", "take_snapshot"),
    "stamp": ("transfer.receive", "stamp"),
    "show": ("node.data", "show"),
    "earlier_data": ("node.data", "earlier"),
    "prune_data": ("node.data", "prune"),
    "relay": ("server.relay", "relay"),
    "bridge": ("server.relay", "bridge"),
    "setup": ("workspace.setup", "set_up"),
    "storage": ("workspace.setup", "check_storage"),
    "mounted": ("workspace.setup", "check_mount"),
    "template": ("workspace.template", "finish_template"),
    "unseal": ("workspace.template", "unseal_if_damaged"),
    "finish": ("node.hooks", "finish_sweep"),
    "pack": ("node.send_files", "pack"),
    "purge": ("workspace.outside_links", "delete_own_folders"),
    "read": ("metrics.reread", "read_files"),
    "rehearse": ("slurm.polling", "rehearse"),
    "job": ("slurm.job", "run_job"),
    "rank": ("slurm.job", "run_rank"),
}


def main() -> None:
    mode, cluster, node = sys.argv[1:]
    module, function = MODES[mode]
    handler = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    try:
        send_message({"protocol": PROTOCOL})
        try:
            result = handler(Scope(cluster, node), read_message())
        except (AgentError, OSError) as error:
            code = error.code if isinstance(error, AgentError) else "os_error"
            send_message({"error": str(error), "code": code})
            sys.exit(str(error))  # in the middle of a tar stream, only this is noticed
        else:
            send_message({"result": result})
    except (BrokenPipeError, EOFError):
        pass  # the caller has gone, and nobody is left to tell
