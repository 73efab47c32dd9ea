"""Tables in a program's output: a header with rows, or a box of names and values. No I/O."""

from __future__ import annotations

import re
from typing import NamedTuple

from .labels import PLAIN, SETTINGS, SETTINGS_WORD, Label, as_word, split_in, split_of
from .lines import COUNTERS, Values, number_in
from .mappings import NULLS

MAX_CELLS = 100
MAX_HEADERS = 8

_BARS = "|│┃║"
_BAR = re.compile(f"[{_BARS}]")
_SPACED = re.compile(r"\S+(?: \S+)*")
_WORD = re.compile(r"\S+")
_METER = re.compile(r": +\d+%[| ].*")  # a bar whose description is the row
_SPREAD = re.compile(r" *(?:±|\+/?-) *[\d.]+%?| \([\d.]+%?\)")
_MEASURE = re.compile(r"(?i)(?<![a-z])(?:epoch|step|iter|loss|acc|reward|score|m?ap|f1|err)")
_SUMMARY = re.compile(r"(?i)all|total|overall|mean|avg|average|summary|global")
_CLASSES = re.compile(r"(?i)class(?:es)?|categor(?:y|ies)|labels?|id|tag|entity")
_FOLDS = re.compile(r"(?i)fold|seed")
_NAMES = re.compile(r"(?i)(?:\w+ )?(?:metrics?|key|stat\w*|measure)")
_VALUES = re.compile(r"(?i)values?|results?|dataloader \d+")
_OF_SETTINGS = re.compile(
    rf"(?i)(?:{SETTINGS_WORD})|(?:hyper-?)?param(?:eter)?|setting|option|argument"
)
_BLANK = frozenset(("", "±", "↑", "↓", *NULLS))
_COUNTER_OF = {"e": "epoch", "ep": "epoch", "it": "iter", **{name: name for name in COUNTERS}}


class Cells(NamedTuple):
    texts: list[str]
    mark: str  # what parts them: a bar, a comma, a semicolon or spaces
    line: str


def cells_of(line: str) -> Cells:
    line = _METER.sub("", line)
    if _BAR.search(line):
        inner = line.strip()
        inner = inner[1:-1] if inner[0] in _BARS and inner[-1] in _BARS else inner.strip(_BARS)
        return Cells([cell.strip() for cell in _BAR.split(inner)], "|", line)
    for mark in ";,":
        if mark in line and " " not in line.strip().replace(f"{mark} ", mark):
            texts = [cell.strip() for cell in line.split(mark)]
            if mark == ";":  # which leaves the comma free to be the decimal point
                texts = [text.replace(",", ".") for text in texts]
            return Cells(texts, mark, line)
    line = _SPREAD.sub(lambda match: " " * len(match[0]), line.replace("\t", "  "))
    return Cells(line.split(), " ", line)


def is_header(cells: Cells) -> bool:
    texts = cells.texts
    if not 1 < len(texts) <= MAX_CELLS or any(text[-1:] in (":", "=") for text in texts):
        return False
    is_laid_out = cells.mark != " " or "  " in cells.line.strip() or _MEASURE.match(texts[0])
    return bool(is_laid_out) and all(_number(text) is None for text in texts) and any(texts)


def is_row(cells: Cells) -> bool:
    count = sum(_number(text) is not None for text in cells.texts[: MAX_CELLS + 1])
    if not (count and 1 < len(cells.texts) <= MAX_CELLS):
        return False
    blank = sum(text in _BLANK for text in cells.texts) if cells.mark == "|" else 0
    return 3 * count >= len(cells.texts) - blank


class _Header:
    def __init__(self, cells: Cells) -> None:
        self.cells = cells
        self.is_telling = any(map(_MEASURE.search, cells.texts))
        self.form: list[bool] | None = None  # which cells of its first row have a decimal point
        self._subject = ""  # which a row with an empty first cell shares with the one above

    def values(self, cells: list[tuple[str, str]]) -> list[Values]:
        """`| task | metric | value |` has a row for each metric of each task."""
        columns = [column.lower() for column, _ in cells]
        if "metric" not in columns[1:] or "value" not in columns:
            return _values(cells)
        place, value = columns.index("metric"), _number(cells[columns.index("value")][1])
        self._subject = cells[0][1] or self._subject
        texts = [self._subject, *(text for _, text in cells[1:place])]
        words = [t for t in texts if _number(t) is None and t.lower() not in ("none", "n/a")]
        split = next(filter(None, map(split_of, words)), "")
        word = as_word(" ".join(t for t in words if not (split_of(t) or _SUMMARY.fullmatch(t))))
        return [] if value is None else [_one(cells[place][1], value, Label(split, word))]

    def match(self, row: Cells) -> list[tuple[str, str]] | None:
        """Each cell under its column's name."""
        names, texts = self.cells.texts, row.texts
        if row.mark != self.cells.mark:
            return None
        if row.mark != " ":
            return list(zip(names, texts)) if len(names) == len(texts) else None
        if _number(texts[0]) is None:  # `traffic light  0.5`
            first = next(n for n, text in enumerate(texts) if _number(text) is not None)
            spaced = _SPACED.findall(row.line)
            texts = [spaced[0], *texts[first:]] if spaced[0] == " ".join(texts[:first]) else texts
        for columns in (names, _SPACED.findall(self.cells.line)):
            if len(columns) == len(texts) and (columns is names or len(columns) > 1):
                return list(zip(columns, texts))
        if len(names) + 1 == len(texts) and self.cells.line.startswith("  "):
            is_index = _has_counter(names) and _number(texts[0]) is not None  # as pandas prints
            return list(zip(["class", *names], texts))[is_index:]
        filled, marks = texts[: len(names)], texts[len(names) :]
        is_marked = marks and all(_number(text) is None for text in marks)  # `0.9  <- best`
        is_of_numbers = _number(texts[0]) is not None and any("." in text for text in filled)
        if is_marked and is_of_numbers and names == _SPACED.findall(self.cells.line):
            return list(zip(names, filled))
        return self._aligned(row)

    def _aligned(self, row: Cells) -> list[tuple[str, str]] | None:
        """For a row with empty cells."""
        columns, found = list(_SPACED.finditer(self.cells.line)), {}
        for cell in _WORD.finditer(row.line):
            above = [c for c in columns if c.start() < cell.end() and cell.start() < c.end()]
            if len(above) != 1 or above[0][0] in found:
                return None
            found[above[0][0]] = cell[0]
        return list(found.items())


class Tables:
    """Other lines may come between the rows of a table, and rows of other tables too."""

    def __init__(self) -> None:
        self._headers: list[_Header] = []  # the latest first
        self._open: _Header | None = None  # whose table the last line belonged to
        self._section = Label()  # `| eval/ | |` in a box

    def interrupt(self) -> None:
        self._open, self._section = None, Label()

    def take_header(self, cells: Cells) -> None:
        first, *rest = cells.texts
        if cells.mark == "|" and not any(rest):
            split = split_of(first.rstrip("/"))
            self._section = Label(split, "" if split else as_word(first))
            return
        above = self._open
        if above and len(rest) == 1 and (above.form or _lists_names(above.cells.texts)):
            return  # `| optimizer | adam |`, among names and values
        self._open = _Header(cells)
        if self._open.is_telling:
            self._keep(self._open)

    def take_row(self, row: Cells) -> list[Values] | None:
        """None if it is no row of a table."""
        form = ["." in text or "e-" in text or text.lower() == "nan" for text in row.texts]
        form = [has_point or text in NULLS for has_point, text in zip(form, row.texts)]
        for header in filter(None, (self._open, *self._headers)):
            cells = header.match(row)
            if cells and (header is self._open or _goes_on(header, form, cells)):
                header.form, self._open = header.form or form, header
                self._keep(header)
                return header.values(cells)
        name, *rest = row.texts if row.mark == "|" else _SPACED.findall(row.line)
        value = _number(rest[0]) if len(rest) == 1 else None
        if value is None or not re.match(r"[^\W\d]", name) or not (row.mark == "|" or form[-1]):
            return None
        return [_one(name, value, self._section)]

    def _keep(self, header: _Header) -> None:
        others = [one for one in self._headers if one.cells.texts != header.cells.texts]
        self._headers = [header, *others][:MAX_HEADERS]


def _goes_on(header: _Header, form: list[bool], cells: list[tuple[str, str]]) -> bool:
    """After other lines, any numbers could have the right count by chance."""
    if header.form is None:
        return any(form) and _number(cells[0][1]) is not None
    return header.is_telling and any(form) and form == header.form


def _values(cells: list[tuple[str, str]]) -> list[Values]:
    (corner, subject), rest = cells[0], cells[1:]
    subject = subject.strip("*")
    for column, text in rest:
        if subject.lower() == f"m{column.lower()}" and (mean := _number(text)) is not None:
            return [*_values([(corner, "mean"), *rest]), _one(subject, mean, PLAIN)]  # `mIoU`
    is_named = _number(subject) is None and bool(subject)
    aside = SETTINGS if _OF_SETTINGS.fullmatch(corner) else ""
    is_about_rows = _CLASSES.fullmatch(corner) or split_of(subject) or _SUMMARY.fullmatch(subject)
    is_a_pair = len(rest) == 1 and not (is_about_rows or _MEASURE.search(rest[0][0]))
    if is_named and (is_a_pair or _lists_names([column for column, _ in cells])):
        return [
            _one(subject, value, _column_label(corner, column, len(rest), aside))
            for column, text in rest
            if (value := _number(text)) is not None
        ]
    if len(dict(cells)) < len(cells):  # several classes side by side
        return []
    label = Label(next(filter(None, (split_of(text) for _, text in cells)), ""))
    is_a_class = _CLASSES.fullmatch(corner)
    if (is_named or is_a_class) and not (split_of(subject) or _SUMMARY.fullmatch(subject)):
        label = label._replace(word=as_word(subject))
    elif not is_named and _FOLDS.fullmatch(corner) and not _has_counter([c for c, _ in rest]):
        label = label._replace(word="fold")
    values = Values()
    for column, text in rest if is_a_class else cells:
        name, value = _name(column), _number(text)
        if name.lower() in _COUNTER_OF and value is not None:
            values[_COUNTER_OF[name.lower()]] = value
        elif value is not None and "/" not in text and re.search(r"\w", name):
            values.put(name, value, label)
        elif text in NULLS and not label.word:
            values.nulls = [*values.nulls, label.series(name)]
    return [values]


def _has_counter(columns: list[str]) -> bool:
    return any(column.lower() in _COUNTER_OF for column in columns)


def _lists_names(header: list[str]) -> bool:
    """Its rows are named for metrics or settings, and not its columns."""
    corner, *columns = header
    is_of_values = all(split_of(column) or _VALUES.fullmatch(column) for column in columns)
    return bool(is_of_values or _OF_SETTINGS.fullmatch(corner) or _NAMES.fullmatch(corner))


def _column_label(corner: str, column: str, count: int, aside: str) -> Label:
    split = split_of(column)
    return Label(
        split or split_in(corner), aside or ("" if split or count == 1 else as_word(column))
    )


def _one(name: str, value: float, label: Label) -> Values:
    values = Values()
    values.put(_COUNTER_OF.get(name.lower(), name) if name[2:] else name, value, label)
    return values


def _name(column: str) -> str:
    """`Box(P  R  mAP50)` brackets several columns."""
    column = re.sub(r" *\(%\)$", "", column)
    return (
        column if column.count("(") == column.count(")") else column.rpartition("(")[2].rstrip(")")
    )


def _number(cell: str) -> float | None:
    """Of `3/10`, the 3."""
    if not cell or not (cell[0] in "0123456789-+.*" or cell.lower() in ("nan", "inf")):
        return None
    return (
        number_in(_SPREAD.sub("", cell).strip("*").partition("/")[0])
        if cell.count("/") < 2
        else None
    )
