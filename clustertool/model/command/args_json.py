"""A setting as documents: for `{{args_json}}`, `{{args_json_file}}` and `wandb.config`."""

from __future__ import annotations

import io
import json
from collections.abc import Collection
from typing import Any

from msgspec import Struct
from ruamel.yaml import YAML

from clustertool.model.command.template import variable_of
from clustertool.model.space import Setting

_WRITE_JSON = (
    'CLUSTERTOOL_ARGS_JSON_FILE="$CLUSTERTOOL_TRIAL_DIR/args.json"; '
    'printf %s "$CLUSTERTOOL_ARGS_JSON" > "$CLUSTERTOOL_ARGS_JSON_FILE" || exit; '
)
# Many machines have only `python3`.
_FIND_PYTHON = "CLUSTERTOOL_INTERPRETER=python; hash python 2>&- || CLUSTERTOOL_INTERPRETER+=3; "
# The file is how W&B's own agent gives a run its parameters. They outrank the script's defaults.
_SET_UP_WANDB = (
    'export WANDB_MODE="${WANDB_MODE:-offline}" '
    'WANDB_ERROR_REPORTING="${WANDB_ERROR_REPORTING:-false}" '
    'WANDB_SWEEP_PARAM_PATH="$CLUSTERTOOL_TRIAL_DIR/wandb-config.yaml"; '
    'printf %s "$CLUSTERTOOL_WANDB_CONFIG" > "$WANDB_SWEEP_PARAM_PATH" || exit; '
)


class ParameterFormats(Struct, frozen=True):
    is_wandb: bool = False
    paths: dict[str, tuple[str, ...]] = {}  # of the nested parameters, by dotted name
    hydra: tuple[str, ...] = ()  # the command's words that name programs which use Hydra

    def nested(self, setting: Setting) -> dict[str, Any]:
        tree: dict[str, Any] = {}
        for name, value in setting.items():
            *parents, last = self.paths.get(name, (name,))
            branch = tree
            for parent in parents:
                branch = branch.setdefault(parent, {})
            branch[last] = value.typed
        return tree

    def built_ins(self, setting: Setting, used: Collection[str]) -> dict[str, str]:
        """Those that can be shown before a node has the trial."""
        as_json = {"args_json": json.dumps(self.nested(setting))} if "args_json" in used else {}
        return {"interpreter": "python", **as_json}

    def prologue(self, setting: Setting, used: Collection[str]) -> tuple[str, dict[str, str]]:
        """Shell to run before a command with these placeholders, and the variables it reads."""
        script, variables = _FIND_PYTHON * ("interpreter" in used), {}
        if "args_json" in used or "args_json_file" in used:
            variables[variable_of("args_json")] = json.dumps(self.nested(setting))
            script += _WRITE_JSON * ("args_json_file" in used)
        if self.is_wandb:
            variables[variable_of("wandb_config")] = _wandb_config(self.nested(setting))
            script += _SET_UP_WANDB
        return script, variables


def _wandb_config(tree: dict[str, Any]) -> str:
    yaml, text = YAML(typ="safe", pure=True), io.StringIO()
    yaml.version = (1, 1)  # wandb's, in which JSON's 1e-05 is text and a bare `no` is false
    yaml.dump({"wandb_version": 1, **{name: {"value": v} for name, v in tree.items()}}, text)
    return text.getvalue()
