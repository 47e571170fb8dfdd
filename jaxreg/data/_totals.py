"""Rows that sum up or annotate a table, and so are no examples.

Such a row shows by its label, or in any language by its arithmetic. A short column of small counts
often holds a sum by chance, so one column alone counts only if it is long or its values are fine.
"""

import math

import numpy as np

from jaxreg.data._cells import Cells
from jaxreg.data._labels import fold
from jaxreg.data._reading import option

_TOTAL = r"(?i)((grand )?total[es]?|totaal|sum|summe|(ins)?gesamt|(.* )?sub-? ?totals?( .*)?):?"
# These are ordinary categories too, so they count only where a column has them once.
_AVERAGE = r"(?i)(average|avg\.?|mean|median):?"
_MIN_TERMS = 6
# With this many terms, or a sum of this many of the column's smallest steps, chance is ruled out.
_MANY_TERMS, _MANY_STEPS = 30, 100
# So many other rows, such as a grand total and an average, may stand beyond the last sum.
_MAX_BEYOND = 3
# So many equal sums in a row are a pattern, and the rest of the column is not searched.
_MANY_GROUPS = 30
_EXACT = 1e-11


def refuse(cells: Cells, numbers: dict[str, np.ndarray]) -> None:
    _refuse_labels(cells)
    if cells.options.time:  # Each row has a time of its own.
        return
    columns = list(numbers.values())
    for find in (_rounded_total, _exact_total):
        row = find(columns, cells.length)
        if row is not None:
            raise ValueError(f"{cells.where(row)} is a total of other rows. Remove every such row")
    last = cells.row(cells.length - 1)
    if len(last) > 2 and " " in last[0] and not any(last[1:]):
        raise ValueError(f"{cells.where(cells.length - 1)} is a total or a note. Remove it")


def _refuse_labels(cells: Cells) -> None:
    """A label is an ordinary value if the user or training says so, or if every row has it."""
    # Comparing with 'A' first spares the numbers a regular expression.
    query = f"""SELECT min(index), place, v FROM cells
        WHERE v >= 'A' AND regexp_full_match(v, '{_TOTAL}|{_AVERAGE}') GROUP BY place, v
        HAVING count(*) < {cells.length} AND (count(*) = 1 OR regexp_full_match(v, '{_TOTAL}'))
        ORDER BY ALL"""
    declared = set(map(fold, cells.options.categorical))
    trained = (
        {fold(name): known for name, known in cells.known.inputs.items()} if cells.known else {}
    )
    for index, place, label in cells.database.execute(query).fetchall():
        name = cells.header[place]
        if fold(name) in declared or fold(label) in map(fold, trained.get(fold(name)) or ()):
            continue
        if cells.known and fold(name) == fold(cells.known.target):  # Its labels are checked later.
            continue
        message = f"{cells.where(index)} is a total. Remove it"
        if name and not cells.known:
            message += f". If {label!r} is an ordinary value, give {option('categorical', [name])}"
        raise ValueError(message)


def _rounded_total(columns: list[np.ndarray], length: int) -> int | None:
    """A row that is about the sum of all the others, in most of the columns that it fills."""
    filled, votes = np.zeros(length, int), np.zeros(length, int)
    is_telling = np.zeros(length, bool)
    for column in columns:
        is_filled = ~np.isnan(column)
        filled += is_filled
        values = np.where(is_filled, column, 0)
        is_sum = _is_half(values, 1e-3)
        votes += is_sum
        if is_sum.any() and _stands_out(values):
            is_telling |= is_sum
    is_total = (2 * votes > filled) & (is_telling | (votes > 2))
    return int(is_total.argmax()) if is_total.any() else None


def _exact_total(columns: list[np.ndarray], length: int) -> int | None:
    """A row that is a total or a subtotal in two columns, or beyond chance in one."""
    suspects = set()
    for column in columns:
        values = np.where(np.isnan(column), 0, column)
        if 2 * np.count_nonzero(values) <= length:
            continue
        is_sum = _is_half(values, _EXACT)
        row = int(is_sum.argmax()) if is_sum.any() and _stands_out(values) else _subtotal(values)
        if row is None:
            continue
        if row in suspects or _is_beyond_chance(values):
            return row
        suspects.add(row)
    return None


def _is_half(values: np.ndarray, tolerance: float) -> np.ndarray:
    """Which values are half of the column's sum, and so the sum of the others."""
    total = values.sum()
    if np.count_nonzero(values) < _MIN_TERMS or not total:
        return np.zeros(len(values), bool)
    return np.abs(2 * values - total) <= tolerance * abs(total)


def _stands_out(values: np.ndarray) -> bool:
    """Whether half the sum is no ordinary value, as it often is where both signs cancel out."""
    if values.min() >= 0 or values.max() <= 0:
        return True
    return np.count_nonzero(4 * np.abs(values) >= abs(values.sum())) == 1


def _is_beyond_chance(values: np.ndarray) -> bool:
    if np.count_nonzero(values) >= _MANY_TERMS:
        return True
    millionths = [round(1e6 * value) for value in values[values != 0].tolist()]
    return abs(sum(millionths)) >= 2 * _MANY_STEPS * math.gcd(*millionths)


def _subtotal(values: np.ndarray) -> int | None:
    """The first sum in a column that falls into groups, each with its sum below or each above."""
    if values.min() < 0:
        return None
    for rows in (np.arange(len(values)), np.arange(len(values))[::-1]):
        column = values[rows]
        before = np.r_[0, column.cumsum()]
        for end in range(len(column), max(0, len(column) - _MAX_BEYOND - 1), -1):
            sums = _sums_of_groups(column[:end], before)
            if not sums or _is_pattern(column[sums]):
                continue
            if np.count_nonzero(column[:end]) - len(sums) >= max(_MIN_TERMS, 2 * len(sums)):
                return int(rows[sums].min())
    return None


def _is_pattern(sums: np.ndarray) -> bool:
    """A column of flags, or one that goes 1, 2, 3, 1, 2, 3, falls into groups with equal sums."""
    return len(sums) > 1 and len(set(sums)) == 1


def _sums_of_groups(column: np.ndarray, before: np.ndarray) -> list[int]:
    """Takes the last row for a sum, finds where its group starts, and goes on from there.

    `before[i]` is the sum of the rows before `i`. The result is empty unless every row is reached.
    """
    sums, row = [], len(column) - 1
    while row >= 0:
        slack, wanted = _EXACT * before[row], before[row] - column[row]
        start = int(before.searchsorted(wanted - slack))
        if start >= row or column[row] <= slack or before[start] > wanted + slack:
            return []
        sums.append(row)
        if len(sums) == _MANY_GROUPS and _is_pattern(column[sums]):
            return []
        row = start - 1
    return sums
