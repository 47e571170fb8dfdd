"""The column that puts a table's rows in order of time: dates in some spelling, or numbers."""

import dataclasses
import datetime
import re
from collections.abc import Iterable

import numpy as np

from jaxreg.data import _columns
from jaxreg.data._cells import Cells
from jaxreg.data._reading import option

_ORDERS = ("%Y %m %d", "%d %m %Y", "%m %d %Y", "%d %m %y", "%m %d %y", "%y %m %d")
_NAMED = ("%d %b %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%b %d %Y")
_DAYS = [order.replace(" ", mark) for order in _ORDERS for mark in "-/."]
_DAYS += [*_NAMED, *(spelling.replace("%b", "%B") for spelling in _NAMED)]
_CLOCKS = ("", " %H:%M", " %H:%M:%S", " %H:%M:%S.%g", " %I:%M %p", " %I:%M:%S %p")
_MONTHS = ("%Y-%m", "%Y/%m", "%m/%Y", "%m.%Y", "%b %Y", "%B %Y", "%b-%Y", "%YM%m")
_SHORT_MONTHS = ("%b-%y", "%b %y", "%B-%y", "%B %y")
_PACKED = ("%Y%m%d", "%d%m%Y", "%m%d%Y")
# A spreadsheet may leave out the clock at midnight, so each spelling of the day has all clocks.
_SPELLINGS = {day: [day + clock for clock in _CLOCKS] for day in _DAYS}
_SPELLINGS |= {spelling: [spelling] for spelling in (*_MONTHS, *_SHORT_MONTHS, *_PACKED)}
# Too many plain numbers fit these for them to be read without asking.
_DOUBTFUL = ["%d%m%y", "%m%d%y", "%y%m%d", "%m%Y", "%m%y"]
_DOUBTFUL += [day + clock for day in _PACKED[1:] for clock in ("%H", "%H%M", "%H%M%S")]
# These are never read without asking either. They are offered where sorting is in doubt.
_RARE = ("%Y%m", "%Y.%m", "%G%V", "%Y%j", "%d.%m", "%m.%d", "%b-%d", "%b %d")
_QUARTER = r"""CASE WHEN regexp_full_match(v, '(?i)\d{4}[- :/]?Q[1-4]|Q[1-4][- /]?\d{4}') THEN
    make_date(try_cast(regexp_extract(v, '(\d{4})($|\D)', 1) AS INT),
        3 * try_cast(regexp_extract(v, '(?i)Q([1-4])', 1) AS INT) - 2, 1) END"""
_STANDARD = {"ISO 8601": "try_cast(v AS TIMESTAMPTZ)", "quarters": _QUARTER}
_NUMBER = r"[+-]?(?=\.?\d)[\d,]*\.?\d*([eE][+-]?\d+)?"
_HAS_YEAR = re.compile("%-?[yYGcx]")
_YEAR = 365.25 * 86400e6


@dataclasses.dataclass(frozen=True)
class Times:
    """The rows' `order` in time, and their sorted `values`. Dates are microseconds from 1970."""

    order: np.ndarray
    values: np.ndarray
    # The spelling of the dates, or None for numbers.
    spelling: str | None

    def labels(self, rows: slice) -> list[str] | list[float]:
        values = self.values[rows]
        if not self.spelling:
            return [int(value) if value.is_integer() else value for value in values.tolist()]
        return np.datetime_as_string(values.astype("datetime64[us]"), "auto").tolist()

    def label(self, row: int) -> str:
        return str(self.labels(slice(row, row + 1 or None))[0])

    def position(self, name: str, time: str) -> int:
        """The number of rows before the `time` that the option `name` gave."""
        try:
            if self.spelling:
                date = datetime.datetime.fromisoformat(time)
                value = 1e6 * date.replace(tzinfo=date.tzinfo or datetime.UTC).timestamp()
            else:
                value = float(time)
        except ValueError:
            raise ValueError(
                f"{option(name, time)} is not a time like {option(name, self.label(-1))}"
            ) from None
        return int(np.searchsorted(self.values, value))


def read_times(cells: Cells, name: str) -> Times:
    spelling, values = _dates(cells, name) or (None, _columns.numbers(cells, [name]).values[name])
    if (is_missing := np.isnan(values)).any():
        raise ValueError(f"{cells.quote(name, is_missing)}, and so no time. Fill or remove the row")
    order = np.argsort(values, kind="stable")
    if (repeats := np.flatnonzero(np.diff(values[order]) == 0)).size:
        first, second = order[repeats[0] : repeats[0] + 2].tolist()
        raise ValueError(
            f"column {name!r} has one time twice, in {cells.where(first)} and "
            f"{cells.where(second)}. Keep one row for each time"
        )
    if cells.is_checked:
        _check_order(cells, name, values, spelling)
    return Times(order, values[order], spelling)


def _is_in_order(values: np.ndarray) -> bool:
    """Oldest first or newest first."""
    steps = np.diff(values)
    return bool((steps > 0).all() or (steps < 0).all())


def _check_order(cells: Cells, name: str, values: np.ndarray, spelling: str | None) -> None:
    """The file's own order is overruled only by times that cannot be misread, or by the user."""
    if _is_in_order(values):
        return
    rises = np.diff(values) > 0
    is_moved = np.r_[False, rises != (rises.mean() > 0.5)]
    start = f"{cells.quote(name, is_moved)}, which is out of order"
    if spelling and spelling not in _STANDARD and not _HAS_YEAR.search(spelling):
        raise ValueError(f"{start}, and has no year. Add the years, or put the rows in order")
    if cells.options.date_format != "auto":
        return
    if spelling:
        if "%y" not in spelling:
            return
        advice = "Write years with four digits, or give"
    else:
        steps = np.diff(np.sort(values))
        # Weeks that run from 40 to 52 and on from 1 are evenly spaced too.
        wraps = is_moved.sum() == 1 and _is_in_order(np.roll(values, -is_moved.argmax()))
        if np.allclose(steps, steps[0], rtol=1e-6, atol=0) and not wraps:
            return
        advice = "Number the rows in order of time, or give"
    rare = [
        key for key, dates in _readings(cells, name, _RARE).items() if not np.isnan(dates).any()
    ]
    choices = " or ".join(option("date_format", key) for key in (*rare, spelling or "number"))
    raise ValueError(f"{start} or is not what it seems. {advice} {choices}")


def _dates(cells: Cells, name: str) -> tuple[str, np.ndarray] | None:
    """The spelling and the dates, if all spellings that fit agree. None for plain numbers."""
    options, usual = cells.options, (cells.known and cells.known.date_format) or ""
    if options.date_format == "number":
        return None
    is_open = options.date_format == "auto"
    spellings = [*_SPELLINGS, *_DOUBTFUL, *_STANDARD] if is_open else [options.date_format]
    readings = _readings(cells, name, spellings)
    whole = {
        spelling: dates
        for spelling, dates in readings.items()
        if not np.isnan(dates).any() and not (is_open and spelling in _DOUBTFUL)
    }
    if not whole and is_open and re.fullmatch(_NUMBER, cells.row(0)[cells.places[name]]):
        if options.rules >= 3:
            _check_numbers(cells, name, readings)
        return None
    if not whole:
        is_bad = min(map(np.isnan, readings.values()), key=np.sum, default=np.ones(1))
        raise ValueError(
            f"{cells.quote(name, is_bad)}, which is not a date "
            f"{'like the others' if readings else 'in a known spelling'}. Write every date as "
            f"2020-01-31, or give their spelling, as in {option('date_format', '%d/%m/%Y')}"
        )
    (spelling, dates), *others = [(usual, whole[usual])] if usual in whole else whole.items()
    for other, rival in others:
        if (differs := dates != rival).any():
            raise ValueError(
                f"{cells.quote(name, differs)}, and no row shows which part is the day. Give "
                f"{option('date_format', spelling)} or {option('date_format', other)}"
            )
    if "%y" in spelling and not is_open and cells.is_checked:
        dates = _with_centuries(dates)
    # Such years are read as 1969 to 2068, so the 1960s would come last.
    if "%y" in spelling and (np.diff(np.sort(dates)) > 20 * _YEAR).any():
        raise ValueError(
            f"column {name!r} leaves its centuries open. Write years with four digits, or put the "
            f"rows in order and give {option('date_format', spelling)}"
        )
    return spelling, dates


def _with_centuries(dates: np.ndarray) -> np.ndarray:
    """Moves the years before each step from 68 to 69 back, if that puts the whole file in order."""
    centuries = np.r_[0, -np.round(np.diff(dates) / (100 * _YEAR)).cumsum()].astype(int)
    moments = dates.astype("datetime64[us]")
    months = moments.astype("datetime64[M]")
    shift = (1200 * (centuries - centuries.max())).astype("timedelta64[M]")
    moved = (months + shift + (moments - months)).astype(np.int64).astype(float)
    return moved if _is_in_order(moved) else dates


def _check_numbers(cells: Cells, name: str, readings: dict[str, np.ndarray]) -> None:
    """Refuses numbers of which most could be dates that come in another order."""
    numbers = cells.select([name], "coalesce(try_cast(v AS DOUBLE), 0)")[name]
    order = np.argsort(numbers)
    fits = {key: dates[order][~np.isnan(dates[order])] for key, dates in readings.items()}
    likely = [key for key, dates in fits.items() if len(dates) >= 0.75 * len(numbers)]
    # A day or month in front moves the number by hundreds. A count does not.
    if (np.diff(numbers[order]) >= 100).any() and any((np.diff(fits[k]) < 0).any() for k in likely):
        choices = " or ".join(option("date_format", key) for key in (*likely, "number"))
        raise ValueError(f"{cells.quote(name, numbers > 0)}, which could be a date. Give {choices}")


def _readings(cells: Cells, name: str, spellings: Iterable[str]) -> dict[str, np.ndarray]:
    """The column in each spelling that fits one of its first cells, with NaN where it does not."""
    parsers = {key: _STANDARD.get(key) or _parser(key, cells.options.rules) for key in spellings}
    # %Y also takes the 20 of 01/02/20, for the year 20.
    parsers = {
        key: f"CASE WHEN year({sql}) BETWEEN 1000 AND 2999 THEN epoch_us({sql})::DOUBLE END"
        for key, sql in parsers.items()
    }
    counts = ", ".join(f"count({sql})" for sql in parsers.values())
    query = cells.database.execute(f"SELECT {counts} FROM {cells.among([name])} AND index < 3")
    fitting = (key for key, count in zip(parsers, query.fetchall()[0], strict=True) if count)
    return {key: cells.select([name], f"coalesce({parsers[key]}, 'nan')")[name] for key in fitting}


def _parser(spelling: str, rules: int) -> str:
    text = "v"
    # A month after its year is clear without its zero, as in 20209.
    if rules >= 3 and spelling != "%Y%m" and re.fullmatch("(%[dmyYHMS])+", spelling):
        # Saved as a number, such a date loses the zeros at its start.
        width, zeros = len(spelling) + 2 * ("%Y" in spelling), 3 if spelling[:2] == "%y" else 1
        text = f"if(length(v) BETWEEN {width - zeros} AND {width}, lpad(v, {width}, '0'), NULL)"
    if rules >= 4 and not _HAS_YEAR.search(spelling):  # DuckDB's 1900 has no 29 February.
        text, spelling = f"{text} || ' 2000'", f"{spelling} %Y"
    formats = ("'" + each.replace("'", "''") + "'" for each in _SPELLINGS.get(spelling, [spelling]))
    return f"try_strptime({text}, [{', '.join(formats)}])"
