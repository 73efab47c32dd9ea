"""What the names in a folder outside the workdir say of it: outputs, or a data set. No I/O."""

from __future__ import annotations

import re
from typing import Collection

_DATA_NAME = re.compile(r"(?<![a-z])(data(sets?)?|images|corpus|corpora|pretrained)(?![a-z])", re.I)
_OUTPUT_NAME = re.compile(
    r"(?<![a-z])(run|multirun|out|output|log|result|exp|experiment|checkpoint|ckpt|snapshot"
    r"|save|saved|wandb|mlrun|tensorboard|tb|artifact|scratch|work_?dir|te?mp)s?(?![a-z])",
    re.I,
)
_OUTPUT_FILE = re.compile(
    r"(?<![a-z])(best|last|latest|final|checkpoint|ckpt|epoch|^model\.)(.*\.)?"
    r"(pth?|ckpt|tar|keras|h5|pkl|msgpack)$|tfevents|^trainer_state\.json$",
    re.I,
)
_OF_A_SAVE = re.compile(
    r"(^|/)((checkpoint|epoch|step)[-_]\d+/[^/]+|optim[^/]*\.(bin|pth?))$", re.I
)
_FOR_SAVES = re.compile(
    r"(^|/)((saved?_?)?model|checkpoint|ckpt|snapshot|weight|run|out|output|save|exp)s?(/|$)", re.I
)
_ONE_RUN = re.compile(r"20\d\d\D?\d\d\D?\d\d\D{0,3}\d\d\D?\d\d|version_\d")


def holds_outputs(name: str, contents: Collection[str] = ()) -> bool:
    """By what a folder is called, or else by the names of the files below it."""
    if is_output_name(name):
        return not is_data_name(name.partition("/")[0])
    # A data set may come with a model or two.
    return not is_data_name(name) and 100 * sum(map(is_output_file, contents)) > len(contents)


def is_data_name(name: str) -> bool:
    return bool(_DATA_NAME.search(name))


def is_output_name(name: str) -> bool:
    return bool(_OUTPUT_NAME.search(name))


def is_output_file(name: str) -> bool:
    return bool(_OUTPUT_FILE.search(name))


def is_of_a_save(path: str) -> bool:
    """A `model.safetensors` anywhere else is likely a pretrained one, which is only read."""
    return is_output_file(path.rpartition("/")[2]) or bool(_OF_A_SAVE.search(path))


def is_place_for_saves(path: str) -> bool:
    return is_of_a_save(path) or bool(_FOR_SAVES.search(path))


def is_of_one_run(path: str) -> bool:
    """A time or a counter in it makes the next run take another name."""
    return bool(_ONE_RUN.search(path))
