"""Rows that sum up or annotate a table, and so are no examples.

Such a row shows by its label, or in any language by its arithmetic. One column can hold a sum by
chance, so alone it counts only if the sum is exact and is made of many values.
"""

import numpy as np

from jaxreg.data._cells import Cells
from jaxreg.data._labels import fold
from jaxreg.data._reading import option

_TOTAL = r"(?i)((grand )?total[es]?|totaal|sum|summe|(ins)?gesamt|(.* )?sub-? ?totals?( .*)?):?"
# These are ordinary categories too, so they count only where a column has them once.
_AVERAGE = r"(?i)(average|avg\.?|mean|median):?"
_MIN_TERMS = 6
# So many other rows, such as a grand total and an average, may stand beyond the last sum.
_MAX_BEYOND = 3
_EXACT = 1e-11


def refuse(cells: Cells, numbers: dict[str, np.ndarray]) -> None:
    _refuse_labels(cells)
    if cells.options.time:  # Each row has a time of its own.
        return
    row = _sum_of_the_others(list(numbers.values()), cells.length)
    if row is not None:
        raise ValueError(f"{cells.where(row)} is a total. Remove it")
    for name, values in numbers.items():
        row = _first_subtotal(np.nan_to_num(values))
        if row is not None:
            raise ValueError(
                f"{cells.where(row)} is a total: its {name!r} is the sum of the rows beside it. "
                "Remove every such row"
            )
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


def _sum_of_the_others(columns: list[np.ndarray], length: int) -> int | None:
    """A row that is that sum in most of the columns that it fills, or exactly in a full one."""
    filled, votes = np.zeros(length, int), np.zeros(length, int)
    stands_out = np.zeros(length, bool)
    for column in columns:
        filled += ~np.isnan(column)
        values = np.nan_to_num(column)
        terms, total = np.count_nonzero(values), values.sum()
        if terms < _MIN_TERMS or not total:
            continue
        errors = np.abs(2 * values / total - 1)
        votes += errors <= 1e-3  # The terms may have been rounded.
        # Where both signs cancel out, an ordinary value is often half of the total.
        sizes = np.abs(values)
        largest = int(sizes.argmax())
        if values.min() < 0 < values.max() and np.count_nonzero(2 * sizes >= sizes[largest]) > 1:
            continue
        stands_out[largest] |= errors[largest] <= 1e-3
        if errors[largest] <= _EXACT and terms > max(_MIN_TERMS, length / 2):
            return largest
    is_total = (2 * votes > filled) & (stands_out | (votes > 2))
    return int(is_total.argmax()) if is_total.any() else None


def _first_subtotal(values: np.ndarray) -> int | None:
    """A row of a column that falls into groups, each with its sum below it or each above it."""
    if values.min() < 0 or 2 * np.count_nonzero(values) <= len(values):
        return None
    for rows in (np.arange(len(values)), np.arange(len(values))[::-1]):
        column = values[rows]
        before = np.r_[0, column.cumsum()]
        for end in range(len(column), max(0, len(column) - _MAX_BEYOND - 1), -1):
            sums = _sums_of_groups(column[:end], before)
            terms = np.count_nonzero(column[:end]) - len(sums)
            # A column that goes 1, 2, 3, 1, 2, 3 falls into such groups too.
            is_cycle = len(sums) > 1 and len(set(column[sums])) == 1
            if sums and terms >= max(_MIN_TERMS, 2 * len(sums)) and not is_cycle:
                return int(rows[sums].min())
    return None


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
        row = start - 1
    return sums
