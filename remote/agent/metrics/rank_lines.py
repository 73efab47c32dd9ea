"""Of a line that every rank prints with its own number, only rank 0's is read. No I/O.

Each has the value of its share of the data. The last to print, or the best, would be so by chance.
"""

from __future__ import annotations

import re

KNOWN_FORMS = 2000
MARK_BYTES = 100  # a logger's prefix may come first

_MARK = re.compile(rb"(?i)(?:\[(?:rank|default|gpu)[ :=_]*|^rank ?)(\d+)(?:/\d+)?(?:[\]:,]| \|)")
_NUMBER = re.compile(rb" *-?1[1.]*(?:e[-+]?1+)?")  # in a shape


class RankLines:
    def __init__(self) -> None:
        self._forms: set[int] = set()  # hashes of rank 0's lines, less their numbers

    def take(self, lines: list[bytes], shapes: list[bytes]) -> tuple[list[bytes], list[bytes]]:
        """In a shape, all digits are 1."""
        marked = {
            s: hash(_NUMBER.sub(b"1", s)) for s in set(shapes) if _MARK.search(s, 0, MARK_BYTES)
        }
        if not marked:
            return lines, shapes
        kept = [
            place
            for place, shape in enumerate(shapes)
            if shape not in marked or self._is_read(lines[place], marked[shape])
        ]
        return [lines[place] for place in kept], [shapes[place] for place in kept]

    def _is_read(self, line: bytes, form: int) -> bool:
        mark = _MARK.search(line, 0, MARK_BYTES)
        if mark and int(mark[1]):
            return form not in self._forms
        if len(self._forms) < KNOWN_FORMS:
            self._forms.add(form)
        return True
