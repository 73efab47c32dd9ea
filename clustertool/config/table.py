"""`trials: FILE.csv`: a setting a row, as a spreadsheet saves them."""

from __future__ import annotations

import contextlib
import csv
import io
import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from clustertool.config.item import MAX_VALUES, Item
from clustertool.config.parameters import NAME
from clustertool.config.search import MAX_TRIALS
from clustertool.config.text import decoded, read_bytes, shown
from clustertool.errors import InputError

SUFFIXES = (".csv", ".tsv", ".tab", ".txt")
MAX_TABLE_BYTES = 16 << 20
MAX_TITLE_ROWS = 20

_NAME_THE_ENCODING = (
    "Save it as CSV UTF-8, or name its code page under `encoding` in the sweep file. "
    "Excel's plain CSV is in the system's, such as cp1252 in Western Europe and the Americas."
)
_DELIMITERS = ",;\t|"
_SEP = re.compile(r'"?sep=([^" \n])"?[,;\t ]*\n', re.IGNORECASE)
_WORKBOOKS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_DECIMAL = re.compile(r"[-+]?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?")
_GROUPED = re.compile(r"[-+]?[1-9][0-9]{0,2}([,.'\u2019\s][0-9]{3})+([.,][0-9]+)?")
_POINTED = re.compile(r"[-+]?[0-9]+\.[0-9]+")
_FORMULA_ERROR = re.compile(r"#(N/A|DIV/0!|REF!|VALUE!|NAME\?|NUM!|NULL!|ERROR!)|Err:5[0-9]{2}")

_Row = tuple[int, list[str]]  # its line, and its cells up to the last that holds anything


def read_table(
    path: Path, decimal_comma: bool | None, notices: list[str], encoding: str = "UTF-8"
) -> list[Item]:
    """`decimal_comma` is None where the sweep file does not say what `0,5` means."""
    name = shown(path)
    text = _text(path, encoding)
    if sep := _SEP.match(text):  # Excel's own way to name the delimiter
        text = text[sep.end() - 1 :]
    delimiter, titles = _layout(text, name, sep[1] if sep else _DELIMITERS, decimal_comma)
    _check_size(_rows(text, name, delimiter), name, titles)
    rows = itertools.islice(_rows(text, name, delimiter), titles, None)
    line, columns = next(rows, (1, []))
    header = _Header(name, f"{name}:{line}", columns, decimal_comma)
    header.check()
    if titles:
        notices.append(f"{header.where}: these are the names. What is above them is left out.")
    settings = [header.setting(*row) for row in rows if header.is_above(row[1])]
    if not settings:
        raise InputError(f"{header.where}: there are no trials. Give names, then a row a trial.")
    names = [column for column in columns if column]
    short = [setting for setting in settings if len(setting.entries()) < len(names)]
    # The emptiest is the likeliest to be a footnote or a total.
    if emptiest := min(short, key=lambda setting: len(setting.entries()), default=None):
        empty = next(column for column in names if column not in emptiest.entries())
        others = f", and {len(short):,} rows have one" if short[1:] else ""
        notices.append(
            f"{emptiest.where}: `{empty}` is empty. An empty cell sets no parameter{others}."
        )
    return settings


def encoding_of(key: Item) -> str:
    try:
        "a".encode(name := key.text("UTF-8").strip(), "replace")
    except (LookupError, ValueError, InputError):
        raise key.wrong("the name of a text encoding, such as cp1252") from None
    return name


def _text(path: Path, encoding: str) -> str:
    data, name = read_bytes(path, MAX_TABLE_BYTES, "Split it into several sweeps."), shown(path)
    if data.startswith(_WORKBOOKS):
        raise InputError(f"{name}: is a workbook. Save it as CSV UTF-8.")
    return decoded(data, name, encoding, _NAME_THE_ENCODING)


def _rows(text: str, name: str, delimiter: str) -> Iterator[_Row]:
    """Less the blank ones."""
    lines = io.StringIO(text)
    reader, line = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), 1
    try:
        for written in reader:
            cells = [cell.strip() for cell in written]
            while cells and not cells[-1]:
                cells.pop()
            if cells:
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        problem = (
            "a cell is too long, or its quote is never closed"
            if "limit" in str(error)
            else 'a quote is not closed where its cell ends. Inside a cell, write it as ""'
        )
        raise InputError(f"{name}:{line}: {problem}.") from None


def _layout(text: str, name: str, delimiters: str, decimal_comma: bool | None) -> tuple[str, int]:
    """The delimiter, and how many rows stand above the names, which can hold no delimiter."""
    start = text[: 1 << 18]
    tops: dict[str, list[list[str]]] = {delimiter: [] for delimiter in delimiters}
    for delimiter, top in tops.items():
        with contextlib.suppress(InputError):  # a wrong delimiter makes quotes look misplaced
            for _, cells in itertools.islice(_rows(start, name, delimiter), MAX_TITLE_ROWS + 1):
                top.append([cell for cell in cells if cell])
    found = [
        (place, delimiter)
        for delimiter, top in tops.items()
        for place, cells in enumerate(top)
        if len(cells) > max(map(len, top[:place]), default=1) and all(map(NAME.fullmatch, cells))
    ]
    if found:
        place, delimiter = min(found)
        return delimiter, place
    # One column, or names that we will refuse. A lone `0,5` may be one cell.
    first, _, rest = start.strip().partition("\n")
    if not NAME.fullmatch(first.strip('" ')):  # it may be a title
        first += rest.lstrip().partition("\n")[0]
    likeliest = delimiters if decimal_comma is None else sorted(delimiters, key=",".__eq__)
    delimiter = max(likeliest, key=first.count)
    top = tops[delimiter]
    if top and len(top[0]) == 1 and not NAME.fullmatch(top[0][0]):
        wide = (place for place, cells in enumerate(top) if len(cells) > 1)
        return delimiter, next(wide, 0)
    return delimiter, 0


def _check_size(rows: Iterator[_Row], name: str, titles: int) -> None:
    values = 0
    for count, (line, cells) in enumerate(itertools.islice(rows, titles + 1, None), 1):
        values += len(cells)
        if count > MAX_TRIALS or values > MAX_VALUES:
            most = f"{MAX_TRIALS:,} trials" if count > MAX_TRIALS else f"{MAX_VALUES:,} values"
            raise InputError(f"{name}:{line}: there are more than {most}. Split the sweep.")


@dataclass(frozen=True)
class _Header:
    file: str
    where: str
    columns: list[str]
    decimal_comma: bool | None

    def check(self) -> None:
        seen = set()
        for column in filter(None, self.columns):
            if not NAME.fullmatch(column):
                raise InputError(
                    f"{self.where}: `{column[:80]}` cannot name a parameter. The first row has "
                    "the names, in letters, digits, `_`, `.` and `-`."
                )
            if column in seen:
                raise InputError(f"{self.where}: two columns are named `{column}`. Keep one.")
            seen.add(column)

    def is_above(self, cells: list[str]) -> bool:
        """False for a comment, and for the names once more, as in files that were joined."""
        is_comment = (
            len(self.columns) > 1 and len(cells) == 1 and cells[0].startswith(("# ", "```"))
        )
        return not is_comment and cells != self.columns

    def setting(self, line: int, cells: list[str]) -> Item:
        where, entries = f"{self.file}:{line}", {}
        if len(cells) > len(self.columns):
            raise InputError(
                f"{where}: `{cells[-1][:80]}` is in a column with no name. Name the column, or "
                'quote a value that holds the delimiter: "a,b". A decimal comma must be a point.'
            )
        for number, (column, cell) in enumerate(zip(self.columns, cells, strict=False), 1):
            if cell and not column:
                raise InputError(
                    f"{self.where}: column {number} has values, but no name. Name it, or remove it."
                )
            if cell:
                entries[column] = Item(self._value(cell, column, where), where, column)
        return Item(entries, where, "trials", is_row=True)

    def _value(self, cell: str, column: str, where: str) -> str:
        if _FORMULA_ERROR.fullmatch(cell):
            raise InputError(f"{where}: `{column}` is `{cell}`, a formula's error. Give a value.")
        if self.decimal_comma is False:
            return cell
        if _DECIMAL.fullmatch(cell):
            if self.decimal_comma:
                return cell.replace(",", ".")
            thousands = f" If it means {cell.replace(',', '')}, save it so."
            raise InputError(
                f"{where}: `{column}` is `{cell}`, which may have a decimal comma. If it means "
                f"{cell.replace(',', '.')}, add `decimal_comma: true` to the sweep file."
                + thousands * bool(_GROUPED.fullmatch(cell))
                + " To pass it on as it is, add `decimal_comma: false`."
            )
        if _GROUPED.fullmatch(cell) and (self.decimal_comma or not _POINTED.fullmatch(cell)):
            raise InputError(
                f"{where}: `{column}` is `{cell}`, which may have a thousands separator. Save it "
                "without. To pass it on as it is, give `decimal_comma: false` in the sweep file."
            )
        return cell
