"""Plain-text tables."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from clustertool.model.text import plain


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    from tabulate import tabulate

    cells = [["" if cell is None else plain(cell) for cell in row] for row in rows]
    # tabulate would otherwise turn `007` into 7 and `1e-5` into 1e-05.
    return tabulate(cells, [plain(header) for header in headers], disable_numparse=True)
