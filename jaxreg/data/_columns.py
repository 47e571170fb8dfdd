"""What a table's cells mean: numbers in the file's notation, words, or missing values."""

import unicodedata
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from jaxreg.data import _totals
from jaxreg.data._cells import Cells
from jaxreg.data._labels import fold
from jaxreg.data._reading import RULES, Budget, Options, option, warn

# More distinct values than this, or than half the rows, are names or dates rather than categories.
_MAX_CATEGORIES, _FEW_CATEGORIES = 1000, 20
# Fewer spellings count in text, where "None" and "-" are often answers.
_NO_TEXT = ("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "?")
_NO_NUMBER = r"(?i)[-?.\x{2013}]*|#[#A-Z/0]*[#A!?]|n/?a|<na>|none|null|nan"
# A number, perhaps with a sign, brackets or a unit that cannot be read.
_LIKE_A_NUMBER = r"[^\pL\pN]{0,3}\pN[\pN\pZ.,'']*([eE][+-]?\d+)?\PN{0,6}"
# A number among longer words, which names such as Zone 3, A320 and Jan 1 2000 are not.
_AMOUNT = "|".join(
    [
        _LIKE_A_NUMBER,
        r"[^\pL\pN]*\pN+\pZ\PN*",  # 12 kilograms
        r"\PN*\pN+([.,''\x{2019}]\pN+|\pZ\pN{3})+\PN*",  # about 12.5
        r"[^\pL\pN]*([A-Z]{3}\pZ|(Rs|kr)\.?|\pL+\p{Sc})[^\pL\pN]*\pN+\PN*",  # USD 12, R$12
    ]
)
# Word processors curl quotes and lengthen dashes.
_PLAIN_PUNCTUATION = str.maketrans(
    "\u2018\u2019\u201a\u201c\u201d\u201e\u2010\u2012\u2013\u2014\u2212", "'''" + '"""' + "-----"
)
_PLAIN, _HAS_POINT = "try_cast(v AS DOUBLE)", r"regexp_matches(v, '\d\.\d')"


class Columns(NamedTuple):
    """Each column's values, with NaN where one is missing, and the notation that was found."""

    values: dict[str, np.ndarray]
    # For a column of text, the words that its values are indices of.
    words: dict[str, list[str]]
    decimal: str | None
    percentages: list[str]


def holding_text(cells: Cells, names: Collection[str]) -> set[str]:
    """The columns in which most cells, and most different values, are unlike numbers.

    So a word among numbers is an error when they are read, however often it stands there.
    """
    text = _unlike(cells, f"FROM {cells.among(names)}", _LIKE_A_NUMBER)
    if cells.options.rules < 4:
        return text
    if text:
        text = _unlike(cells, f"SELECT DISTINCT place, v FROM {cells.among(text)}", _AMOUNT)
    strings = [name for name in names if cells.is_string.get(cells.places[name])]
    return text | _codes(cells, strings) if strings else text


def _unlike(cells: Cells, values: str, pattern: str) -> set[str]:
    """The columns in which most of what the query `values` gives is no number and no `pattern`."""
    is_number = (
        f"CASE WHEN isfinite({_PLAIN}) THEN 1 "
        f"WHEN regexp_full_match(v, '{_NO_NUMBER}|#.*|[+-]?(nan|inf|infinity)') THEN NULL "
        f"ELSE regexp_full_match(v, '{pattern}')::INT END"
    )
    query = f"SELECT place FROM ({values}) GROUP BY place HAVING avg({is_number}) < 0.5"
    return {cells.header[place] for (place,) in cells.database.execute(query).fetchall()}


def _codes(cells: Cells, strings: Collection[str]) -> set[str]:
    """The Parquet columns of strings that are digits alone, or would merge as numbers."""
    query = rf"""SELECT place FROM {cells.among(strings)}
        AND NOT regexp_full_match(v, '{_NO_NUMBER}')
        GROUP BY place HAVING bool_and(regexp_full_match(v, '\d+'))
        OR count(DISTINCT v) FILTER ({_PLAIN} IS NOT NULL) > count(DISTINCT {_PLAIN})"""
    return {cells.header[place] for (place,) in cells.database.execute(query).fetchall()}


def read(cells: Cells, names: Sequence[str], as_text: set[str]) -> Columns:
    Budget(cells.options.max_gb).add(8 * cells.length * len(names), f"has {cells.length} rows")
    if max(cells.places[name] for name in names) >= cells.shortest[0]:
        raise ValueError(
            f"line {cells.shortest[1]} has fewer cells than the header. Remove it if it is a note "
            "or was cut off. Otherwise give it a separator for each cell that is missing"
        )
    columns = numbers(cells, [name for name in names if name not in as_text])
    if cells.is_checked:
        _totals.refuse(cells, columns.values)
    # Codes spare Python a string for each cell.
    words = f"SELECT '' UNION SELECT v FROM {cells.among(as_text)} ORDER BY 1"
    cells.database.execute(f"CREATE TYPE word AS ENUM ({words})")
    ((known,),) = cells.database.execute("SELECT enum_range(NULL::word)").fetchall()
    declared = set(map(fold, cells.options.categorical))
    for name, column in cells.select(as_text, "enum_code(v::word)").items():
        absent = ("",) if cells.options.rules < 3 or fold(name) in declared else _NO_TEXT
        found, codes = np.unique(column, return_inverse=True)
        columns.words[name] = [known[code] for code in found]
        is_gap = np.array([word in absent for word in columns.words[name]])
        columns.values[name] = np.where(is_gap[codes], np.nan, codes)
    return columns


def numbers(cells: Cells, names: Sequence[str]) -> Columns:
    """Columns that can be read in only one way settle the decimal mark for the others."""
    options, known = cells.options, cells.known
    marks = ("point", "comma") if options.decimal == "auto" else (options.decimal,)
    # A number that Parquet holds as one has no notation: DuckDB wrote it, with a point.
    typed = [name for name in names if cells.is_string.get(cells.places[name]) is False]
    columns = cells.select(typed if cells.is_checked else [], _number("point"))
    for name, values in columns.items():
        if np.isinf(values).any():
            raise _unreadable(cells, name, np.isinf(values))
    names = [name for name in names if name not in columns]
    readings = {marks[0]: cells.select(names, _number(marks[0]))}
    if options.decimal == "auto":
        readings["comma"] = _with_commas(cells, readings["point"])
    sure, doubtful = {}, []
    for name in names:
        failures = {mark: np.isinf(readings[mark][name]) for mark in marks}
        whole = [mark for mark in marks if not failures[mark].any()]
        if not whole:
            raise _unreadable(cells, name, min(failures.values(), key=np.sum))
        if len(whole) == 1:
            sure[name] = whole[0]
        elif not np.array_equal(readings["point"][name], readings["comma"][name], equal_nan=True):
            doubtful.append(name)
    evidence, chosen = set(sure.values()), dict(sure)
    if not evidence and known and known.decimal and known.delimiter == cells.delimiter:
        evidence = {known.decimal}
    # "1,2" may be a list. Only a number like "1.234,5", or training, proves that points group.
    commas = [name for name in sure if sure[name] == "comma"]
    is_proved = bool(known and known.decimal == "comma")
    if doubtful and commas and not is_proved:
        is_proved = options.rules < 3 or bool(cells.having(commas, _HAS_POINT))
    for name, has_point in cells.select(doubtful, _HAS_POINT).items():
        point, comma = readings["point"][name], readings["comma"][name]
        differs = np.nan_to_num(point) != np.nan_to_num(comma)
        left = evidence
        if has_point[differs].all() and not is_proved:
            # Commas part the cells where points are decimal, and semicolons where commas are.
            if cells.delimiter == ",":
                left = {"point"}
            elif cells.delimiter != ";" and cells.is_checked:
                left = evidence | {"point"} if evidence else evidence
        if len(left) != 1:
            raise ValueError(
                f"{cells.quote(name, differs)}, which could be {point[differs][0]:g} or "
                f"{comma[differs][0]:g}. Give {' or '.join(option('decimal', m) for m in marks)}"
            )
        (chosen[name],) = left
        if chosen[name] == "point" and commas:
            advice = f"If they group thousands, give {option('decimal', 'comma')}."
            warn(f"The points in {name!r} are read as decimal. {advice}")
    columns |= {name: readings[chosen.get(name, marks[0])][name] for name in names}
    decimal = used.pop() if len(used := set(chosen.values())) == 1 else None
    return Columns(columns, {}, decimal, _percentages(cells, columns))


def _with_commas(cells: Cells, with_points: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The same columns with decimal commas. That is slow, so it is done only where it matters."""
    fitting = [name for name, values in with_points.items() if not np.isinf(values).any()]
    # One unfit cell rules a column out, and its first rows usually have one.
    ruled_out = cells.having(fitting, f"index < 5 AND isinf({_number('comma')})")
    columns = dict.fromkeys(ruled_out, np.full(cells.length, np.inf))
    # A column with neither mark reads alike in both ways.
    rest = [name for name in with_points if name not in columns]
    marked = cells.having(rest, "contains(v, '.') OR contains(v, ',')")
    return with_points | columns | cells.select(marked, _number("comma"))


def _number(decimal: str) -> str:
    """SQL for a cell with this decimal mark: NaN if it is missing, and infinite if it is unfit."""
    mark, other = ".," if decimal == "point" else ",."
    group, signed = rf"[{other}''\x{{2019}}\pZ]", "replace(v, chr(8722), '-')"
    digits = rf"([1-9]\d{{0,2}}({group}\d{{3}})+|\d*)([{mark}]\d*)?([eE][+-]?\d+)?"
    bare = rf"replace(regexp_replace({signed}, '{group}|[\p{{Sc}}%]', '', 'g'), ',', '.')"
    return rf"""coalesce(
        CASE WHEN NOT contains(v, '{other}') AND NOT contains(v, '_') THEN {_PLAIN} END,
        CASE WHEN regexp_full_match(v, '{_NO_NUMBER}') THEN 'nan'::DOUBLE
            WHEN regexp_full_match({signed}, '[+-]?\p{{Sc}}?\pZ*[+-]?{digits}\pZ*[\p{{Sc}}%]?')
            THEN try_cast({bare} AS DOUBLE) / if(suffix(v, '%'), 100, 1) END,
        'inf'::DOUBLE)"""


def _percentages(cells: Cells, columns: dict[str, np.ndarray]) -> list[str]:
    """The columns of percentages. All must keep to one unit, and fit float32."""
    symbol = rf"if({_PLAIN} IS NULL, greatest(unicode(regexp_extract(v, '[\p{{Sc}}%]')), 0), 0)"
    found, before = [], cells.known.percentages if cells.known else []
    symbols = cells.select(cells.having(columns, f"{_PLAIN} IS NULL"), symbol)
    for name in columns:
        units = symbols.get(name, np.zeros(1, int))
        size, unit = np.abs(columns[name]), units[(units > 0).argmax()]
        # A currency may be left out, but 30 among percentages could be 0.3.
        if (is_odd := (units != unit) & (size > 0) & ((units > 0) | (unit == ord("%")))).any():
            raise _unreadable(cells, name, is_odd)
        if (is_huge := size > np.finfo(np.float32).max).any():
            raise ValueError(f"{cells.quote(name, is_huge)}, too large for float32. Rescale it")
        if cells.known and (size > 0).any() and (unit == ord("%")) != (name in before):
            was = "with" if name in before else "without"
            raise ValueError(f"{cells.quote(name, size > 0)}. Write it {was} %, as in training")
        found += [name] * bool(unit == ord("%"))
    return found


def _unreadable(cells: Cells, name: str, is_bad: np.ndarray) -> ValueError:
    return ValueError(
        f"{cells.quote(name, is_bad)}, which is not a plain number in the notation of the others. "
        f"Correct it. If these are not quantities, give {option('categorical', [name])} or "
        f"{option('ignore', [name])}"
    )


def texts(columns: Columns, name: str, rows: np.ndarray) -> tuple[list[str], np.ndarray]:
    """The distinct words of those rows, with an empty one for a gap, and each row's index."""
    found, codes = np.unique(columns.values[name][rows], return_inverse=True)
    return ["" if np.isnan(code) else columns.words[name][int(code)] for code in found], codes


def categories(columns: Columns, name: str, rows: np.ndarray, options: Options) -> list[str]:
    """The distinct words of those rows. Unless the user declared the column, they are checked."""
    found = sorted(texts(columns, name, rows)[0], key=lambda value: (fold(value), value))
    if fold(name) in map(fold, options.categorical):
        return found
    keep, alike = option("categorical", [name]), dict[str, str]()
    if len(found) > min(_MAX_CATEGORIES, max(_FEW_CATEGORIES, len(rows) // 2)):
        raise ValueError(
            f"column {name!r} has {len(found)} different texts in {len(rows)} rows, such as "
            f"{found[1][:40]!r}. Leave it out with {option('ignore', [name])}, order the rows by "
            f"it with {option('time', name)}, or keep it with {keep}"
        )
    for value in found:
        key = unicodedata.normalize("NFKC", value).rstrip(".").translate(_PLAIN_PUNCTUATION)
        key = key if options.rules == RULES else value  # An old run's data was checked before.
        if value and (other := alike.setdefault(fold(key), value)) != value:
            raise ValueError(
                f"column {name!r} has both {other!r} and {value!r}. Spell them alike, or if they "
                f"are different things, give {keep}"
            )
    return found
