"""A CSV file as a header and rows of text.

Python's reader splits it, since DuckDB's cannot pad short rows without losing all that follows an
unclosed quote.
"""

import csv
import gzip
import io
import itertools
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from jaxreg.data._labels import fold
from jaxreg.data._reading import INDEX_NAMES, Budget, Options, listed, option

BLANKS = " \t\r\n\xa0"
_TITLE_ROWS, _BLOCK = 50, 2**16
# At the start of any line, since files get joined.
_BYTE_ORDER_MARK = re.compile(r"\ufeff(?<![^\r\n]\ufeff)")
_LINE_BREAKS = re.compile(r"[\r\n]+")


class Header(NamedTuple):
    delimiter: str
    names: list[str]
    line: int


def with_index_named(names: list[str], options: Options) -> list[str]:
    """Names the column that pandas leaves unnamed, if the time is asked for under that name."""
    time = options.time or ""
    if fold(time) not in INDEX_NAMES or fold(time) in map(fold, names) or "" not in names:
        return names
    place = names.index("")
    return [*names[:place], time, *names[place + 1 :]]


def find_header(path: Path, wanted: Collection[str], usual: str, options: Options) -> Header:
    """The row near the top that is most like the header. The `usual` delimiter wins a tie."""
    given = options.delimiter
    delimiters = [given.replace(r"\t", "\t")] if given else [usual, *",;\t|"]
    top = list(itertools.islice(_lines(path, options), _TITLE_ROWS))
    found = []
    for delimiter in dict.fromkeys(delimiters):
        rows = [(line, row) for line, row, _ in _records(top, delimiter) if any(row)]
        # yfinance spreads its header over three rows, of which the last names only the time.
        levels = {row[0]: row[1:] for _, row in rows[:2]}
        if levels.keys() == {"Price", "Ticker"} and rows[2:] and not any(rows[2][1][1:]):
            rows[:3] = [(rows[2][0], [rows[2][1][0], *levels["Price"]])]
        found += [(delimiter, with_index_named(row, options), line) for line, row in rows]
    if not found:
        raise ValueError("is empty")
    names = set(map(fold, wanted))
    likeness = [(len(names & set(map(fold, row))), sum(map(bool, row)) > 1) for _, row, _ in found]
    delimiter, header, line = found[likeness.index(max(likeness))]
    # In a file with no header, a name can match a value, which then stands in other rows too.
    is_value = any(re.fullmatch(r"-?\d+[.,]\d+", cell) for cell in header) and any(
        mark == delimiter and other != line and names & set(map(fold, row))
        for mark, row, other in found
    )
    if is_value or not max(likeness)[0]:
        raise ValueError(
            f"has no header with {listed(wanted)}. It starts with [{listed(header)}]. If that is "
            "data, add a line above it that names the columns. If it is split wrongly, give the "
            f"separator, as in {option('delimiter', ';')}"
        )
    return Header(delimiter, header, line)


def rows_below(
    path: Path, header: Header, options: Options, *, is_checked: bool
) -> Iterator[tuple[int, list[str]]]:
    """Each row with the number of its first line. A blank line is a row of no cells."""
    width, names = len(header.names), {name.lower() for name in header.names}
    # Columns that are named by numbers could meet their names in a row by chance.
    may_repeat = is_checked and any(map(str.isalpha, "".join(names)))
    for line, row, own in _records(_lines(path, options), header.delimiter):
        if line < header.line:
            continue
        # Only a quote makes a row span lines, run to the end of the file, or swallow a separator.
        is_quoted = is_checked and '"' in own[0]
        if is_quoted and (len(own) > 1 or len(row) < width or own[0].count('"') % 2):
            _check_quotes(line, own, _mark(header.delimiter), width)
        if line == header.line:
            continue
        if may_repeat and row and row[0].lower() in names and names == set(map(str.lower, row)):
            raise ValueError(f"line {line} repeats the header. Remove it")
        is_blank = len(row) == 1 and not own[0].strip(BLANKS)
        yield line, [] if is_blank else row


def _lines(path: Path, options: Options) -> Iterator[str]:
    budget, opener = Budget(options.max_gb), gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=options.encoding, newline="") as file:
            # Whole lines, many at a time. The limit also stops a line that never ends.
            while text := file.read(_BLOCK) + file.readline(int(1e9 * options.max_gb) + 1):
                budget.add(len(text), "unpacks to much text")
                if "\0" in text and options.rules >= 3:
                    raise UnicodeError("it has a null character")
                text = _BYTE_ORDER_MARK.sub("", text).replace("\0", "?")
                yield from io.StringIO(unicodedata.normalize("NFC", text), newline="")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"is not text in {options.encoding} ({error}). Give its encoding, such as "
            f"{option('encoding', 'windows-1252')} or {option('encoding', 'utf-16')}"
        ) from error


def _mark(delimiter: str) -> str:
    """The one character that stands for the delimiter."""
    return delimiter if len(delimiter) == 1 else "\x1f"


def _records(lines: Iterable[str], delimiter: str) -> Iterator[tuple[int, list[str], list[str]]]:
    """The number of each row's first line, its cells, and the lines that it was made from."""
    mark = _mark(delimiter)
    lines = lines if mark == delimiter else (line.replace(delimiter, mark) for line in lines)
    lines, copy = itertools.tee(lines)
    reader, start = csv.reader(lines, delimiter=mark, skipinitialspace=True), 1
    try:
        for row in reader:
            own = [next(copy)]
            if reader.line_num > start:
                own += itertools.islice(copy, reader.line_num - start)
            line = own[0]
            # Most lines of numbers have nothing to strip, and this finds that out fastest.
            if " " in line or '"' in line or "\t" in line or "\xa0" in line:
                row = [cell.strip(BLANKS) for cell in row]
            yield start, row, own
            start += len(own)
    except csv.Error as error:
        raise _stray_quote(start) from error


def _check_quotes(line: int, own: list[str], mark: str, width: int) -> None:
    """Refuses a quote that is never closed, or that only another stray one closes.

    Two ditto or inch marks look like a quoted cell. They show in that, taken as plain characters,
    they would leave whole rows.
    """
    row = next(csv.reader(own, delimiter=mark, skipinitialspace=True))
    spanning = [cell for cell in row if _LINE_BREAKS.search(cell)]
    if spanning:
        try:
            next(csv.reader(own, delimiter=mark, skipinitialspace=True, strict=True))
        except csv.Error as error:
            raise _stray_quote(line) from error
    elif len(row) >= width:
        return
    quoted, spaced = "\0".join(spanning or row), mark + " "
    # Prose has a space after each comma, which this row's real separators lack.
    if 0 < quoted.count(mark) == quoted.count(spaced) == "".join(own).count(spaced):
        return
    unquoted = mark.join(cell if cell in spanning or not spanning else "" for cell in row)
    if all(part.count(mark) == width - 1 for part in _LINE_BREAKS.split(unquoted)):
        raise _stray_quote(line)


def _stray_quote(line: int) -> ValueError:
    return ValueError(
        f"line {line} has a quote that is not closed in its cell. Close it, or remove it. In place "
        "of a ditto mark, write the value"
    )
