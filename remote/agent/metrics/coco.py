"""The summary that COCO's evaluator prints, under the names that papers give it. No I/O."""

from __future__ import annotations

import re

from .labels import Label
from .lines import Values

_KIND = re.compile(r" *(?:IoU metric: |Evaluate annotation type \*)(\w+)\*?")
_ROW = re.compile(
    r" *Average \w+ +\((A[PR])\) @\[ IoU=\d\.(\d+)(:[\d.]+)? *\| area= *(\w+) "
    r"\| maxDets= *(\d+) \] = (-?\d+\.\d+)"
)


def is_coco(line: str) -> bool:
    return bool(_ROW.fullmatch(line) or _KIND.fullmatch(line))


class Coco:
    def __init__(self) -> None:
        self._kind = "coco"  # boxes and masks are summed up in the same words

    def take(self, line: str) -> Values:
        values = Values()
        if kind := _KIND.fullmatch(line):
            self._kind = kind[1]
        elif row := _ROW.fullmatch(line):
            name, overlap, is_range, area, detections, value = row.groups()
            name += ("" if is_range else overlap) + ("" if area == "all" else area[0])
            if float(value) >= 0:  # -1 says that there was no object of that size
                name += detections if name == "AR" else ""
                values.put(name, float(value), Label(word=self._kind))
        return values
