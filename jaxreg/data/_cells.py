"""A CSV or Parquet file as cells of text, held by DuckDB. Their meaning is decided later."""

import contextlib
import csv
import dataclasses
import functools
import glob
import gzip
import io
import itertools
import re
import textwrap
import unicodedata
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path

import duckdb
import numpy as np

from jaxreg.data._dataset import Table
from jaxreg.data._labels import fold
from jaxreg.data._reading import Budget, Options, listed, option, warn

# DuckDB's own buffers, which even a tiny file needs.
_OVERHEAD_GB = 0.5
_TITLE_ROWS, _BLOCK, _BATCH_CELLS, _MAX_CELL = 50, 2**16, 2**18, 2**21
# The delimiter, the names and the line.
_Header = tuple[str, list[str], int]
# At the start of any line, since files get joined.
_BYTE_ORDER_MARK = re.compile(r"\ufeff(?<![^\r\n]\ufeff)")
_BLANKS = " \t\r\n\xa0"


@dataclasses.dataclass
class Cells:
    """The rows below the header that are not empty.

    The table `cells` has a line for each cell: its row's `index`, its column's `place`, and its
    text `v`. So one query serves any number of columns. Queries have no order unless they ask.
    """

    database: duckdb.DuckDBPyConnection
    options: Options
    # The table of the trained model that this one is read for.
    known: Table | None
    delimiter: str = ","
    header: list[str] = dataclasses.field(default_factory=list)
    places: dict[str, int] = dataclasses.field(default_factory=dict)
    length: int = 0
    # The number of cells and the line of the row that ends soonest.
    shortest: tuple[float, int] = (np.inf, 0)

    @property
    def is_checked(self) -> bool:
        """An old run's own data must load as it did. Other data need not."""
        return bool(self.known) or not self.options.old_reading

    def find(self, name: str) -> str:
        """The header's spelling of `name`."""
        found = [name] if name in self.places else [n for n in self.places if fold(n) == fold(name)]
        if len(found) != 1:
            raise ValueError(f"has no column {name!r}. Its columns are {listed(self.places)}")
        return found[0]

    def among(self, names: Collection[str]) -> str:
        return f"cells WHERE place IN ({', '.join(str(self.places[n]) for n in names) or -1})"

    def select(self, names: Collection[str], expression: str) -> dict[str, np.ndarray]:
        """An SQL expression of the cell `v`, for every row of those columns."""
        query = self.database.execute(
            f"SELECT {expression} AS result FROM {self.among(names)} ORDER BY index, place"
        )
        columns = query.fetchnumpy()["result"].reshape(self.length, len(names)).T.copy()
        return dict(zip(sorted(names, key=self.places.__getitem__), columns, strict=True))

    def row(self, index: int) -> list[str]:
        query = f"SELECT v FROM cells WHERE index = {index} ORDER BY place"
        return [cell for (cell,) in self.database.execute(query).fetchall()]

    def where(self, index: int) -> str:
        """Titles and empty rows are not counted, so the row's content helps to find it."""
        content = " | ".join(self.row(index))
        return f"data row {index + 1} ({content[:60]}{'...' if len(content) > 60 else ''})"

    def quote(self, name: str, is_chosen: np.ndarray) -> str:
        """Starts a message about the first of the chosen cells."""
        index = int(is_chosen.argmax())
        return f"column {name!r} has {self.row(index)[self.places[name]]!r} in {self.where(index)}"


@contextlib.contextmanager
def opened(
    path: Path, wanted: Collection[str], options: Options, known: Table | None
) -> Iterator[Cells]:
    """The table whose header is the first row to name the `wanted` columns."""
    Budget(options.max_gb).add(path.stat().st_size, "is large")
    config: dict[str, str | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "temp_directory": "",
        "memory_limit": f"{options.max_gb + _OVERHEAD_GB}GB",
    }
    field_limit = csv.field_size_limit(_MAX_CELL)
    try:
        with duckdb.connect(config=config) as database:
            database.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
            database.execute("CREATE TABLE cells (index INTEGER, place INTEGER, v VARCHAR)")
            cells = Cells(database, options, known)
            is_parquet = path.suffix.lower() in (".parquet", ".pq")
            _insert(cells, _parquet(cells, path) if is_parquet else _csv(cells, path, wanted))
            yield cells
    except duckdb.OutOfMemoryException as error:
        raise ValueError(
            f"takes over {options.max_gb:g} GB to read. If that is right, raise {option('max_gb')}"
        ) from error
    except duckdb.Error as error:
        cause = textwrap.shorten(str(error).split("LINE 1")[0], 300).rstrip(".")
        raise ValueError(f"truncated or unreadable ({cause})") from error
    finally:
        csv.field_size_limit(field_limit)


def _insert(cells: Cells, rows: Iterator[list[str]]) -> None:
    """Fills the table from a header and the rows below it."""
    cells.header = next(rows)
    cells.places = {name: place for place, name in enumerate(cells.header) if name}
    width, names = len(cells.header), [name for name in cells.header if name]
    if len(cells.places) < len(names):
        raise ValueError(f"has two columns named {max(names, key=names.count)!r}. Rename one")
    # Lists that are unnested side by side stay aligned, so each cell carries its own address.
    numbered = "SELECT unnest(range($start, $start + len($rows))) AS index, unnest($rows) AS r"
    split = (
        f"SELECT index, unnest(range({width})), unnest(string_split(r, chr(0))) FROM ({numbered})"
    )
    while batch := list(map("\0".join, itertools.islice(rows, _BATCH_CELLS // width + 1))):
        cells.database.execute(f"INSERT INTO cells {split}", {"start": cells.length, "rows": batch})
        cells.length += len(batch)
    if not cells.length:
        raise ValueError("has no rows below its header, or a quote in it that is not closed")
    if any(cell and not name for name, cell in zip(cells.header, cells.row(0), strict=True)):
        warn("An index column with no name is left out.")


def _parquet(cells: Cells, path: Path) -> Iterator[list[str]]:
    query, file = cells.database.cursor().execute, [glob.escape(str(path.resolve()))]
    total = "coalesce(sum(greatest(total_uncompressed_size, 4 * num_values)), 0)"
    ((size,),) = query(f"SELECT {total} FROM parquet_metadata(?)", file).fetchall()
    Budget(cells.options.max_gb).add(size, "unpacks to many values")
    text = "coalesce(replace(nfc_normalize(COLUMNS(*)::VARCHAR), chr(0), ''), '')"
    result = query(f"SELECT {text} FROM read_parquet(?, hive_partitioning = false)", file)
    yield ["" if name == "__index_level_0__" else name.strip() for name, *_ in result.description]
    yield from filter(any, ([v.strip(_BLANKS) for v in row] for row in iter(result.fetchone, None)))


def _csv(cells: Cells, path: Path, wanted: Collection[str]) -> Iterator[list[str]]:
    options, usual = cells.options, cells.known.delimiter if cells.known else ","
    delimiters = (
        [options.delimiter.replace(r"\t", "\t")] if options.delimiter else [usual, *",;\t|"]
    )
    top = list(itertools.islice(_lines(path, options), _TITLE_ROWS))
    cells.delimiter, header, start = _header(top, wanted, delimiters)
    yield header
    width, unnamed = len(header), [place for place, name in enumerate(header) if place and not name]
    for line, row in _rows(_lines(path, options), cells.delimiter, cells.is_checked):
        if line <= start:
            continue
        if len(row) == width and not unnamed:
            yield row
            continue
        if len(row) < width and not (options.time and len(row) == 1):  # That awaits its forecast.
            cells.shortest = min(cells.shortest, (len(row), line))
        row += [""] * (width - len(row))
        if any(row[width:]) or any(map(row.__getitem__, unnamed)):
            raise ValueError(
                f"line {line} has a value in a column that the header does not name. Name it, or "
                "quote cells that hold the separator"
            )
        yield row[:width]


def _lines(path: Path, options: Options) -> Iterator[str]:
    budget, opener = Budget(options.max_gb), gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding=options.encoding, newline="") as file:
            # Whole lines, many at a time. The limit also stops a line that never ends.
            while text := file.read(_BLOCK) + file.readline(int(1e9 * options.max_gb) + 1):
                budget.add(len(text), "unpacks to much text")
                if "\0" in text and not options.old_reading:
                    raise UnicodeError("it has a null character")
                text = _BYTE_ORDER_MARK.sub("", text).replace("\0", "?")
                yield from io.StringIO(unicodedata.normalize("NFC", text), newline="")
    except (UnicodeError, LookupError) as error:
        raise ValueError(
            f"is not text in {options.encoding} ({error}). Give its encoding, such as "
            f"{option('encoding', 'windows-1252')} or {option('encoding', 'utf-16')}"
        ) from error


def _rows(lines: Iterable[str], delimiter: str, is_strict: bool) -> Iterator[tuple[int, list[str]]]:
    """Each row that is not empty, with the number of its first line.

    DuckDB's own reader cannot pad short rows without losing all that follows an unclosed quote.
    """
    mark = delimiter if len(delimiter) == 1 else "\x1f"
    split = functools.partial(csv.reader, delimiter=mark, skipinitialspace=True)
    lines = lines if mark == delimiter else (line.replace(delimiter, mark) for line in lines)
    lines, copy = itertools.tee(lines)
    reader, start = split(lines), 1
    try:
        for row in reader:
            own = [next(copy)]
            if reader.line_num > start:
                own += itertools.islice(copy, reader.line_num - start)
            if is_strict and (len(own) > 1 or (row and row[-1].endswith(("\n", "\r")))):
                next(split(own, strict=True))
                # A stray quote can be closed by another. Then each line is a whole row.
                if len(own) > 2 and {line.count(mark) for line in own} == {len(row) - 1}:
                    raise csv.Error
            if any(row := [cell.strip(_BLANKS) for cell in row]):
                yield start, row
            start += len(own)
    except csv.Error as error:
        raise ValueError(
            f"line {start} has a quote that is not closed in its cell. Close it, or remove it"
        ) from error


def _header(top: list[str], wanted: Collection[str], delimiters: list[str]) -> _Header:
    """The row that is most like the header."""
    found = []
    for delimiter in dict.fromkeys(delimiters):
        rows = list(_rows(top, delimiter, False))
        # yfinance spreads its header over three rows, of which the last names only the time.
        levels = {row[0]: row[1:] for _, row in rows[:2]}
        if levels.keys() == {"Price", "Ticker"} and rows[2:] and not any(rows[2][1][1:]):
            rows[:3] = [(rows[2][0], [rows[2][1][0], *levels["Price"]])]
        found += [(delimiter, row, line) for line, row in rows]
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
    return delimiter, header, line
