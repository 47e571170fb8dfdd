"""A CSV or Parquet file as cells of text, held by DuckDB. Their meaning is decided later."""

import contextlib
import csv
import dataclasses
import glob
import itertools
import textwrap
from collections.abc import Collection, Iterator
from pathlib import Path

import duckdb
import numpy as np

from jaxreg.data import _csv
from jaxreg.data._dataset import Table
from jaxreg.data._labels import fold
from jaxreg.data._reading import INDEX_NAMES, RULES, Budget, Options, listed, option, warn

# DuckDB's own buffers, which even a tiny file needs.
_OVERHEAD_GB = 0.5
_BATCH_CELLS, _MAX_CELL = 2**18, 2**21


@dataclasses.dataclass
class Cells:
    """The rows below the header.

    The table `cells` has a line for each cell: its row's `index`, its column's `place`, and its
    text `v`. So one query serves any number of columns. DuckDB returns lines in any order once a
    query has a join, and it makes one of a long `IN`. So no result is read by its position.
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
    # For each place of a Parquet file, whether its type is text. A CSV file has no types.
    is_string: dict[int, bool] = dataclasses.field(default_factory=dict)

    @property
    def is_checked(self) -> bool:
        """An old run's own data must load as it did. Other data need not."""
        return bool(self.known) or self.options.rules == RULES

    def find(self, name: str) -> str:
        """The header's spelling of `name`."""
        found = [name] if name in self.places else [n for n in self.places if fold(n) == fold(name)]
        if len(found) != 1:
            message = f"has no column {name!r}. Its columns are {listed(self.places)}"
            if name == self.options.time and "" in self.header and not self.known:
                message += f". For the one with no name, give {option('time', INDEX_NAMES[0])}"
            raise ValueError(message)
        return found[0]

    def among(self, names: Collection[str]) -> str:
        return f"cells WHERE place IN ({', '.join(str(self.places[n]) for n in names) or -1})"

    def select(self, names: Collection[str], expression: str) -> dict[str, np.ndarray]:
        """An SQL expression of the cell `v`, never NULL, for every row of those columns."""
        if not names:
            return {}
        slots = np.zeros(len(self.header), np.intp)
        slots[[self.places[name] for name in names]] = np.arange(len(names))
        query = f"SELECT index, place, {expression} AS result FROM {self.among(names)}"
        found = self.database.execute(query).fetchnumpy()
        # Putting each value at its address is faster than having DuckDB sort them.
        columns = np.empty((len(names), self.length), found["result"].dtype)
        columns[slots[found["place"]], found["index"]] = found["result"]
        return dict(zip(names, columns, strict=True))

    def having(self, names: Collection[str], condition: str) -> list[str]:
        """Those of the columns in which some cell `v` meets an SQL condition."""
        query = f"SELECT DISTINCT place FROM {self.among(names)} AND ({condition})"
        places = {place for (place,) in self.database.execute(query).fetchall()} if names else ()
        return [name for name in names if self.places[name] in places]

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
    path: Path,
    wanted: Collection[str],
    options: Options,
    known: Table | None,
    *,
    keeps_empty: bool = False,
) -> Iterator[Cells]:
    """The table whose header is the first row to name the `wanted` columns.

    A row in which every cell is empty is left out, unless `keeps_empty`.
    """
    Budget(options.max_gb).add(path.stat().st_size, "is large")
    config: dict[str, str | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "preserve_insertion_order": True,
        "temp_directory": "",
        "memory_limit": f"{options.max_gb + _OVERHEAD_GB}GB",
    }
    field_limit = csv.field_size_limit(_MAX_CELL)
    try:
        with duckdb.connect(config=config) as database:
            database.execute("SET GLOBAL TimeZone = 'UTC'; SET enable_progress_bar = false")
            database.execute("CREATE TABLE cells (index INTEGER, place INTEGER, v VARCHAR)")
            cells = Cells(database, options, known)
            if path.suffix.lower() in (".parquet", ".pq"):
                _insert(cells, _parquet_rows(cells, path, keeps_empty))
            else:
                _insert(cells, _csv_rows(cells, path, wanted, keeps_empty))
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


def _parquet_rows(cells: Cells, path: Path, keeps_empty: bool) -> Iterator[list[str]]:
    query, file = cells.database.cursor().execute, [glob.escape(str(path.resolve()))]
    total = "coalesce(sum(greatest(total_uncompressed_size, 4 * num_values)), 0)"
    ((size,),) = query(f"SELECT {total} FROM parquet_metadata(?)", file).fetchall()
    Budget(cells.options.max_gb).add(size, "unpacks to many values")
    source = "read_parquet(?, hive_partitioning = false)"
    described = query(f"SELECT * FROM {source} LIMIT 0", file).description
    names = [name for name, *_ in described]
    if cells.options.rules >= 4:
        # DuckDB renames a column whose name another has in any letter case, as `A` to `A_1`.
        fields = query("SELECT name, num_children FROM parquet_schema(?)", file).fetchall()
        names = _top_level(fields)
    cells.is_string = {
        place: str(kind) == "VARCHAR" for place, (_, kind, *_) in enumerate(described)
    }
    names = ["" if name == "__index_level_0__" else name.strip() for name in names]
    yield _csv.with_index_named(names, cells.options)
    text = "coalesce(replace(nfc_normalize(COLUMNS(*)::VARCHAR), chr(0), ''), '')"
    # A plain SELECT keeps the order of the file, under `preserve_insertion_order`.
    result = query(f"SELECT {text} FROM {source}", file)
    rows = ([cell.strip(_csv.BLANKS) for cell in row] for row in iter(result.fetchone, None))
    yield from rows if keeps_empty else filter(any, rows)


def _top_level(fields: list[tuple[str, int | None]]) -> list[str]:
    """The columns of a Parquet schema, which lists its root and then each field depth first."""
    names, nested = [], 0
    for name, children in fields[1:]:
        if nested:
            nested -= 1
        else:
            names.append(name)
        nested += children or 0
    return names


def _csv_rows(
    cells: Cells, path: Path, wanted: Collection[str], keeps_empty: bool
) -> Iterator[list[str]]:
    options, usual = cells.options, cells.known.delimiter if cells.known else ","
    header = _csv.find_header(path, wanted, usual, options)
    cells.delimiter, width = header.delimiter, len(header.names)
    yield header.names
    unnamed = [place for place, name in enumerate(header.names) if place and not name]
    blank_lines = 0
    for line, row in _csv.rows_below(path, header, options, is_checked=cells.is_checked):
        if not row:
            blank_lines += 1
            continue
        if keeps_empty and width == 1:  # With one column, a blank line is all that a gap leaves.
            yield from [[""]] * blank_lines
        blank_lines = 0
        if not any(row):
            if keeps_empty:
                yield [""] * width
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
