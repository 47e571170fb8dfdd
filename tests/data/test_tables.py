"""CSV and Parquet files, as people save them. Nothing here compiles."""

import dataclasses
import datetime
import gzip
import sys

import duckdb
import numpy as np
import pytest

from jaxreg.data import load
from jaxreg.data._dataset import Expected
from jaxreg.data._reading import named_as_flags
from jaxreg.data._sources import labelled, unlabelled
from jaxreg.runs._settings import Settings

DAYS = [datetime.date(2020, 1, 1) + datetime.timedelta(day) for day in range(30)]
MONTHS = [datetime.date(2020 + month // 12, month % 12 + 1, 1) for month in range(30)]
WEEKS = [DAYS[0] + datetime.timedelta(weeks=week) for week in range(30)]
PRICES, VOLUMES = 1000.25 + 1.5 * np.arange(30), 1001 + 7 * np.arange(30)
KINDS = ["b", "Café", "a c"] * 10
SERIES = {"target": "price", "time": "date", "window": 4}


def lines(date=str, price=str, volume=str, separator=",", days=DAYS):
    cells = zip(map(date, days), map(price, PRICES), map(volume, VOLUMES), KINDS, strict=True)
    return [separator.join(row) for row in [("date", "price", "volume", "kind"), *cells]]


def save(folder, rows, name="data.csv", end="\n", encoding="utf-8"):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes("".join(row + end for row in rows).encode(encoding))
    return folder / name


def changed(old, new, rows=None):
    return [row.replace(old, new) for row in rows or lines()]


def swapped(rows):
    return [*rows[:3], rows[9], *rows[4:9], rows[3], *rows[10:]]


def german(value):
    return f"{value:,}".translate(str.maketrans(",.", ".,"))


def assert_is_the_series(data):
    rows = np.c_[np.eye(3)[[1, 2, 0] * 10], PRICES, VOLUMES]
    for split, targets in (
        (data.train, range(4, 21)),
        (data.val, range(21, 24)),
        (data.test, range(24, 30)),
    ):
        x, y = split.take(slice(None))
        np.testing.assert_array_equal(x, [rows[t - 4 : t] for t in targets])
        np.testing.assert_array_equal(y, PRICES[targets])


FORMS = {
    "clean": {},
    "windows": {"end": "\r\n", "encoding": "utf-8-sig", "name": "a=1 [2]/DATA*.CSV"},
    "mixed line ends": {"rows": [row + "\r" * (i % 2) for i, row in enumerate(lines())]},
    "german": {"rows": lines(lambda d: f"{d:%d.%m.%Y}", german, german, ";")},
    "english": {
        "rows": lines(lambda d: f"{d.month}/{d.day}/{d:%Y}", '"${:,}"'.format, '"{:,}"'.format)
    },
    "titles": {
        "rows": ["Price", "", "Saved: today, by me", *lines()[:9], "", ",,,", " ", *lines()[9:]]
    },
    "newest first": {"rows": lines()[:1] + lines()[:0:-1]},
    "shuffled steps": {"rows": swapped(lines(lambda d: str(d.day / 10)))},
    "uneven steps, newest first": {"rows": lines()[:1] + lines(lambda d: str(d.day**2))[:0:-1]},
    "capitals and spaces": {"rows": [row.upper() for row in lines(separator=" ,\xa0")]},
    "other column order": {"rows": ["\t".join(row.split(",")[::-1]) for row in lines()]},
    "month names": {"rows": lines(lambda d: f'"{d:%B %d, %Y} 1:30 PM"')},
    "serial days": {"rows": lines(lambda d: str(d.toordinal() - 693594))},
    "lost zeros": {"rows": lines(lambda d: f"{d.day}{d:%m%Y}")},
    "quarters": {"rows": lines(lambda d: f"{1974 + d.day // 4}Q{d.day % 4 + 1}")},
    "quarters first": {"rows": lines(lambda d: f"Q{d.day % 4 + 1} {1974 + d.day // 4}")},
    "year and month": {"rows": lines(lambda d: f"{2009 + d.day // 12}{d.day % 12 + 1:02}")},
    "excel's months": {"rows": lines(lambda d: f"{MONTHS[d.day - 1]:%b-%y}")},
    "swiss": {"rows": lines(price=lambda p: f"{p:,}".replace(",", "\u2019"))},
    "a count that could be dates": {"rows": lines(lambda d: str(40190 + d.day))},
    "percentages": {"rows": lines(price=lambda p: f"{100 * p:.0f}%", volume="{}00 %".format)},
    "yfinance": {"rows": ["Price,price,volume,kind", "Ticker,A,A,A", "Date,,,", *lines()[1:]]},
    "two characters apart": {"rows": lines(separator="::"), "options": {"delimiter": "::"}},
    "windows-1252": {
        "rows": lines(price="€{}".format),
        "encoding": "cp1252",
        "options": {"encoding": "windows-1252"},
    },
    "utf-16": {"encoding": "utf-16", "options": {"encoding": "utf-16"}},
    "time zones": {"rows": lines(lambda d: f"2020-01-01T12:00:00-00:{d.day:02}")},
}


@pytest.mark.parametrize("form", FORMS)
def test_a_series_as_people_save_it(tmp_path, form):
    saved = {"rows": lines()} | FORMS[form]
    options = saved.pop("options", {})
    assert_is_the_series(load(save(tmp_path, **saved), **SERIES, **options))


def test_gzip_is_read_and_limited_as_it_unpacks(tmp_path):
    path, text = tmp_path / "data.csv.gz", save(tmp_path, lines()).read_bytes()
    path.write_bytes(gzip.compress(text))
    assert_is_the_series(load(path, **SERIES))
    path.write_bytes(gzip.compress(text + b"1" * 10**6))
    with pytest.raises(ValueError, match=r"unpacks to much text.* raise max_gb"):
        load(path, **SERIES, max_gb=1e-4)
    path.write_bytes(gzip.compress(text)[:-9])
    with pytest.raises(ValueError, match="truncated"):
        load(path, **SERIES)


def test_parquet_is_read_alike_and_limited_before_decoding(tmp_path):
    path = tmp_path / "data.parquet"
    duckdb.read_csv(str(save(tmp_path, lines()))).write_parquet(str(path))
    assert_is_the_series(load(path, **SERIES))
    duckdb.sql("SELECT 1 AS price, 2 AS other FROM range(2000000)").write_parquet(str(path))
    with pytest.raises(ValueError, match=r"unpacks to .* 0.016 GB.* raise max_gb"):
        load(path, target="price", max_gb=0.01)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match=r"data\.parquet: truncated"):
        load(path, target="price")


@pytest.mark.parametrize(
    ("rows", "cause", "fix"),
    [
        (
            lines(lambda d: f"{d:%d/%m/%Y}", days=MONTHS),
            "date_format='%d/%m/%Y' or",
            {"date_format": "%d/%m/%Y"},
        ),
        (
            lines(volume='"{:,}"'.format, price=lambda p: f"{int(100 * p)}e-2"),
            "1001 or 1.001",
            {"decimal": "point"},
        ),
        (
            lines(volume=german, price=lambda p: f"{int(100 * p)}e-2", separator=";"),
            "1.001 or 1001",
            {"decimal": "comma"},
        ),
        (
            lines(lambda d: f"{d:%d%m%y}", days=WEEKS),
            "be a date.*%d%m%y",
            {"date_format": "%d%m%y"},
        ),
        (lines(lambda d: f"{d.month}{d:%Y}", days=MONTHS), "'%m%Y' or", {"date_format": "%m%Y"}),
        (
            lines(lambda d: f"{d:%d%m%Y}0930", days=WEEKS),
            "be a date",
            {"date_format": "%d%m%Y%H%M"},
        ),
        (
            lines(lambda d: f"{d.day // 3 + 1}0{d.day % 3 + 1}20"),
            "'number'",
            {"date_format": "number"},
        ),
        (
            lines(lambda d: f"12/31/{(24 + 3 * d.day) % 100:02}"),
            "/%y'",
            {"date_format": "%m/%d/%y"},
        ),
        (lines(lambda d: f"1/31/{50 + d.day}"), "four digits.*/%y'", {"date_format": "%m/%d/%y"}),
        (lines(lambda d: f"{d.day}.{d:%m}", days=WEEKS), "'%d.%m' or", {"date_format": "%d.%m"}),
        (
            lines(lambda d: f"{d + datetime.timedelta(45):%d.%m}"),  # With 29 February.
            "'%d.%m' or",
            {"date_format": "%d.%m"},
        ),
        (lines(lambda d: f"{d.year}{d.month}", days=MONTHS), "'%Y%m' or", {"date_format": "%Y%m"}),
        (
            lines(lambda d: f"{2020 + d.day // 20}{d.day % 20 + 1}"),
            "out of order.*'%G%V' or",
            {"date_format": "%G%V"},
        ),
        (lines(lambda d: f"{d:%b-%d}", days=WEEKS), "'%b-%d' or", {"date_format": "%b-%d"}),
        (swapped(lines(lambda d: str(d.day**2))), "'number'", {"date_format": "number"}),
        (swapped(lines(lambda d: f"{d:%d-%b-%y}")), "%d-%b-%y", {"date_format": "%d-%b-%y"}),
        ([f"{row},n{i}" for i, row in enumerate(lines())], "21 different texts", {"ignore": "n0"}),
    ],
)
def test_what_is_ambiguous_gets_a_message_whose_advice_works(tmp_path, rows, cause, fix):
    path = save(tmp_path, rows)
    with pytest.raises(ValueError, match=cause):
        load(path, **SERIES)
    assert_is_the_series(load(path, **SERIES, **fix))


@pytest.mark.parametrize(
    ("rows", "options", "cause"),
    [
        (changed("1015,", "about 7,"), {}, "'about 7' in data row 3"),
        (lines(volume="{} kg".format), {}, "'1001 kg' in data row 1"),
        (changed("1003.25", '"1003,25"'), {}, "'1003,25' in data row 3"),
        (lines(price=lambda p: str(p).replace(".", ",")), {}, "the header does not name"),
        (changed("01-09", "01-02"), {}, "twice, in data row 2 .* and data row 9"),
        (changed("01-09", "01-99"), {}, "'2020-01-99' in data row 9"),
        (changed("2020-01-09", ""), {}, "'' in data row 9"),
        (
            swapped(lines(lambda d: f"1/31/{50 + d.day}")),
            {"date_format": "%m/%d/%y"},
            "four digits",
        ),
        (lines(lambda d: str((d.day + 9) % 30)), {}, "'0' in data row 21.* out of order"),
        (
            lines(lambda d: f"{d - datetime.timedelta(9):%d.%m}"),
            {"date_format": "%d.%m"},
            "has no year",
        ),
        (changed("1001,b", "1001,B"), {}, "both 'B' and 'b'"),
        (changed("volume", "kind"), {}, "two columns named 'kind'"),
        ([*lines(), "Total,1,2,b"], {}, "'Total' in data row 31"),
        (changed("1001,b", "1001,b."), {}, "both 'b' and 'b.'"),
        (changed("1001,b", "1001,b\u2013\u2019", changed("a c", "b-'")), {}, "has both"),
        (changed("1003.25", "inf"), {}, "'inf' in data row 3"),
        (changed("1003.25", "#12"), {}, "'#12' in data row 3"),
        (changed("1003.25", "30%"), {}, "'1000.25' in data row 1"),
        (changed("$1003", "€1003", lines(price="${}".format)), {}, "'€1003.25' in data row 3"),
        ([*lines(), "2020-02-01,10"], {}, "line 32 has fewer cells"),
        (lines()[1:], {}, "no header.* add a line above it"),
        (lines()[1:], {"target": "b"}, "no header"),
        (changed("1036,a c", '1036,"big'), {}, "line 7 has a quote that is not closed"),
        (changed("1204,a c", '1204,"big'), {}, "line 31 has a quote"),
        (changed("1176,Café", '1176,24" screen', changed("1036,a c", '1036,"big')), {}, "line 7"),
        (changed("1176,Café", '1176,24"', changed("1036,a c", '1036,"big')), {}, "line 7"),
        (changed("1001,b", '1001,24"', changed("kind", '"kind')), {}, "line 1 has a quote"),
        (lines()[:1], {}, "no rows"),
        ([], {}, "is empty"),
        (lines(), {"target": "cost"}, "no column 'cost'. Its columns are 'date', 'price'"),
        (lines(), {"window": 20}, "21 for training.* Lower window"),
        (lines(), {"test_from": "1/2/2020"}, "like test_from='2020-01-30'"),
        (lines(), {"target": "kind", "task": "regression"}, "holds text"),
        (lines(), {"target": None}, "predict with target"),
        (lines(), {"max_gb": 1e-7}, "raise max_gb"),
    ],
)
def test_bad_tables_name_the_row_and_the_cause(tmp_path, rows, options, cause):
    with pytest.raises(ValueError, match=f"data.csv: .*{cause}") as error:
        load(save(tmp_path, rows), **SERIES | options)
    assert "--" not in str(error.value)


def test_other_refusals(tmp_path, monkeypatch):
    path = save(tmp_path, lines(), encoding="cp1252")
    with named_as_flags(), pytest.raises(ValueError, match=r"not text in utf-8.* --encoding"):
        load(path, **SERIES)
    with pytest.raises(ValueError, match="unknown encoding: ansi2"):
        load(path, **SERIES, encoding="ansi2")
    with named_as_flags(), pytest.raises(ValueError, match="--time and --window go together"):
        load(path, target="price", time="date")
    with pytest.raises(ValueError, match="arrays, to which target does not apply"):
        load("digits", target="price")
    monkeypatch.setitem(sys.modules, "duckdb", None)
    for name in ("_tables", "_columns", "_cells"):
        monkeypatch.delitem(sys.modules, f"jaxreg.data.{name}")
        monkeypatch.delattr(f"jaxreg.data.{name}")
    with pytest.raises(ModuleNotFoundError, match="files extra"):
        load(path, **SERIES)


def test_rows_are_split_once_and_the_target_decides_the_task(tmp_path):
    path = save(tmp_path, [f"{row},{i % 2 if i else 'odd'}" for i, row in enumerate(lines())])
    data = load(path, target="kind", ignore=["date"])
    splits = data.train, data.val, data.test
    assert data.classes == ("a c", "b", "Café") and list(map(len, splits)) == [21, 3, 6]
    assert sorted(np.concatenate([split.rows for split in splits])) == list(range(30))
    x, y = data.test.take(slice(None))
    assert [data.classes[i] for i in y] == [KINDS[i] for i in (x[:, 2].astype(int) - 1001) // 7]
    assert np.bincount(y).tolist() == [2, 2, 2]
    assert load(path, target="odd", features=["price"]).classes == (0, 1)
    assert load(path, target="odd", features=["price"], task="regression").classes == ()
    data = load(path, target="volume", features=["odd"], categorical=["odd"])
    assert data.classes == () and data.table.inputs == {"odd": ["0", "1"]}


def test_later_rows_change_nothing_of_training(tmp_path):
    options = SERIES | {"val_from": "2020-01-15", "test_from": "2020-01-20T12:00"}
    data = load(save(tmp_path, lines()), **options)
    assert (data.table.val_from, data.table.test_from) == ("2020-01-15", "2020-01-21")
    later = [f"{day},7,8,new" for day in DAYS[14:]]
    with pytest.warns(UserWarning, match="'new', which no training row has"):
        other = load(save(tmp_path, lines()[:15] + later), **options)
    np.testing.assert_equal(other.train.take(slice(None)), data.train.take(slice(None)))
    np.testing.assert_equal(other.normalisation(), data.normalisation())
    np.testing.assert_array_equal(other.test.take([0])[0], [[[0, 0, 0, 7, 8]] * 4])


def test_other_files_are_read_as_training_was(tmp_path):
    data = load(save(tmp_path, lines()), **SERIES)
    expected = Expected(data.input_shape, (), data.table, Settings(**SERIES).reading())
    # Fewer categories, another case, a column more, and a last row that awaits its forecast.
    rows = [f"{row.upper()},x" for row in (lines()[0], *lines()[1:11:3], "2020-02-01,,,")]
    rows.append("2020-02-02")
    x, _, names = unlabelled(expected, save(tmp_path, rows))
    np.testing.assert_array_equal(x, [[[0, 1, 0, PRICES[i], VOLUMES[i]] for i in (0, 3, 6, 9)]])
    assert names == ["2020-01-10"]
    with pytest.raises(ValueError, match="has 3 rows, but the model's window needs 4"):
        unlabelled(expected, save(tmp_path, lines()[:4]))
    (split,) = labelled(expected, save(tmp_path, [*lines(), "2020-02-01,5,6,b"])).values()
    assert split.take(slice(None))[1].tolist() == [*PRICES[24:], 5]
    with pytest.warns(UserWarning, match="may have trained on it"):
        assert len(labelled(expected, save(tmp_path, lines()[:11]))["earlier"]) == 6


def trained_on(path, **options):
    data = load(path, **options)
    return data, Expected(data.input_shape, data.classes, data.table, Settings(**options).reading())


@pytest.mark.parametrize("row", [1, 9])
def test_one_impossible_date_does_not_make_the_others_numbers(tmp_path, row):
    rows = lines(lambda d: f"{d:%d%m%Y}", days=WEEKS)
    rows[row] = "31022020" + rows[row][8:]
    with pytest.raises(ValueError, match="date_format='%d%m%Y'"):
        load(save(tmp_path, rows), **SERIES)
    with pytest.raises(ValueError, match=f"'31022020' in data row {row}"):
        load(save(tmp_path, rows), **SERIES, date_format="%d%m%Y")


def test_the_conventions_of_training_settle_what_another_file_leaves_open(tmp_path):
    rows = ["km;preis", *(f"{150 + i}.000;{i},5" for i in range(20))]
    _, model = trained_on(save(tmp_path, rows), target="preis")
    for cells, km in (("150.000", 150_000), ("150,5", 150.5), ("150.25", 150.25)):
        assert unlabelled(model, save(tmp_path, ["km", cells])).x.tolist() == [[km]]
    with pytest.raises(ValueError, match="could be 150 or 150000"):
        unlabelled(model, save(tmp_path, ["km,other", "150.000,1"]))
    with pytest.raises(ValueError, match="without %, as in training"):
        unlabelled(model, save(tmp_path, ["km", "15%"]))

    rows = lines(lambda d: f"{d:%d/%m/%Y}", price="{}%".format, days=WEEKS)
    _, model = trained_on(save(tmp_path, rows), **SERIES)
    rows = lines(lambda d: f"{d:%d/%m/%Y}", price="{}%".format, days=MONTHS)
    assert unlabelled(model, save(tmp_path, rows[:5])).names == ["2020-04-01"]
    with pytest.raises(ValueError, match="with %, as in training"):
        unlabelled(model, save(tmp_path, lines()))


def test_a_quoted_comma_does_not_make_points_group_thousands(tmp_path):
    def read(first, *others):
        rows = [",".join([first, "1.143", *others, str(i)]) for i in range(9)]
        return load(save(tmp_path, ["a,b," + "c," * len(others) + "y", *rows]), target="y")

    for others in ((), ("2.5",)):
        with pytest.warns(UserWarning, match="points in 'b' are read as decimal"):
            assert read('"1,2"', *others).train.x[0, 1] == np.float32(1.143)
    assert read('"1.234,5"').train.x[0].tolist() == [1234.5, 1143]


@pytest.mark.parametrize("separator", ["\t", "|"])
def test_a_list_does_not_settle_the_decimal_mark(tmp_path, separator):
    def table(first):
        rows = [("a", "b", "y"), *((first, "2.031", str(i)) for i in range(9))]
        return save(tmp_path, map(separator.join, rows))

    with pytest.raises(ValueError, match=r"could be 2\.031 or 2031\. Give decimal="):
        load(table("1,2"), target="y")
    data = load(table("1,2"), target="y", decimal="point", categorical="a")
    assert data.train.x[0, 1] == np.float32(2.031)
    assert load(table("1.234,5"), target="y").train.x[0].tolist() == [1234.5, 2031]
    assert Settings(str(table("1,2")), target="y", rules=3).load_data().train.x[0, 1] == 2031


@pytest.mark.parametrize("note", ["red,green,blue\nnew", "red,green\nblue,new"])
def test_a_quoted_cell_may_hold_as_many_separators_as_a_row(tmp_path, note):
    rows = [f'{i},{i}.5,"{note}"' for i in range(9)]
    assert load(save(tmp_path, ["a,y,note", *rows]), target="y").table.inputs["note"] == [note]


def column_of(folder, cells):
    return save(folder, ["a;y", *(f"{cell};{i}.5" for i, cell in enumerate(cells))])


@pytest.mark.parametrize(
    "cells",
    [
        ["<LOD"] * 35 + [f"0.{i}" for i in range(15)],
        ["ND", "trace"] * 20 + ["0.5 mg", "0.7 mg", "2 mg"],
        ["USD 12.50", "USD 7.25"] * 20,
        ["CHF 12", "CHF 7"] * 20,
        ["R$ 12", "R$7"] * 20,
        ["about 1.5", "about 2.5"] * 20,
        ["12 kilograms", "7 kilograms"] * 20,
    ],
)
def test_amounts_never_become_categories_unasked(tmp_path, cells):
    path = column_of(tmp_path, cells)
    with pytest.raises(ValueError, match=r"not a plain number.* categorical=\['a'\]"):
        load(path, target="y")
    assert set(load(path, target="y", categorical="a").table.inputs["a"]) == set(cells)
    assert set(Settings(str(path), target="y", rules=3).load_data().table.inputs["a"]) == set(cells)


@pytest.mark.parametrize(
    "names",
    [
        "Zone 1,Zone 2",
        "A320,B-737,Jan 1 2000,Feb 1 2000,May 1 2000",
        "Golf,Polo,500",
        "18-24,25-34,65+",
        "Poor,Average",
        "Total",
    ],
)
def test_names_stay_categories(tmp_path, names):
    data = load(column_of(tmp_path, names.split(",") * 10), target="y")
    assert set(data.table.inputs["a"]) == set(names.split(","))


@pytest.mark.parametrize(
    "rows",
    [
        ['p,",1', 'q,",2'],
        ['",u,1', '",v,2'],
        ['p,u,"', 'q,v,"'],
        ['p,",1', '",v,2'],
        ['p, ", 1', 'q, ", 2'],
        ['p,",1', "", 'q,",2'],
        ['"p,q",",1', 'q,",2'],
        ['p,"big,1', 'q,24",2'],
        ['",",1'],
    ],
)
def test_stray_quotes_lose_no_row(tmp_path, rows):
    path = save(tmp_path, ["y,a,b", *["p,u,1", "q,v,2"] * 5, *rows, "p,u,1"])
    with pytest.raises(ValueError, match="line 12 has a quote"):
        load(path, target="y", ignore="b")


def test_two_lines_of_prose_are_one_cell(tmp_path):
    rows = ["y,a,b", *['p,u,"Main Street\nDover, Kent, UK"', "q,v,w"] * 5]
    assert len(load(save(tmp_path, rows), target="y").train.x) == 10


@pytest.mark.parametrize("header", ["colour,y", "Colour, Y", "y,colour", '\ufeff"colour","y"'])
def test_a_repeated_header_is_no_example(tmp_path, header):
    rows = ["red,p", "blue,q"] * 5
    with pytest.raises(ValueError, match="line 12 repeats the header"):
        load(save(tmp_path, ["colour,y", *rows, header, *rows]), target="y")


def test_the_unnamed_index_of_a_series_can_be_its_time(tmp_path):
    path = save(tmp_path, changed("date", ""))
    with pytest.warns(UserWarning), pytest.raises(ValueError, match="give time='index'"):
        load(path, **SERIES)
    parquet = tmp_path / "data.parquet"
    table = duckdb.read_csv(str(save(tmp_path, lines(), "named.csv")))
    table.select("price, volume, kind, date AS __index_level_0__").write_parquet(str(parquet))
    for source, time in ((path, "index"), (path, ""), (path, "Unnamed: 0"), (parquet, "index")):
        data, model = trained_on(source, **SERIES | {"time": time})
        assert_is_the_series(data)
        assert unlabelled(model, source).names[-1] == "2020-01-30"
    # A series with no name of its own is called 0, which a value may be too.
    path = save(tmp_path, [",0", *(f"{day},{i % 7}" for i, day in enumerate(DAYS))])
    data = load(path, target="0", time="index", window=1)
    assert data.train.y.tolist() == [i % 7 for i in range(1, 30)]


def parquet_of(folder, columns):
    path = folder / "data.parquet"
    duckdb.sql(f"SELECT {columns}, i + 0.5 AS y FROM range(30) t(i)").write_parquet(str(path))
    return path


@pytest.mark.parametrize("codes", [["001", "01", "1"], ["1", "2", "3"], ["1.1", "1.10", "1.2"]])
def test_parquet_strings_that_are_codes_stay_apart(tmp_path, codes):
    path = parquet_of(tmp_path, f"{codes}[i % 3 + 1] AS a, i || '.25' AS b")
    data = load(path, target="y")
    assert data.table.inputs == {"a": codes, "b": None}
    np.testing.assert_array_equal(data.train.x, np.c_[np.eye(3)[[0, 1, 2] * 10], np.r_[:30] + 0.25])
    assert Settings(str(path), target="y", rules=3).load_data().table.inputs["a"] is None


def test_parquet_numbers_have_no_notation(tmp_path):
    path = parquet_of(tmp_path, "1.125 AS a, '1.234,5' AS b")
    for decimal in ("auto", "comma"):
        assert load(path, target="y", decimal=decimal).train.x[0].tolist() == [1.125, 1234.5]


def test_parquet_columns_keep_names_that_differ_by_case(tmp_path):
    path = parquet_of(tmp_path, "{'p': [1], 'q': 2} AS nested, i AS ab_cd, -i AS xb_cd")
    # DuckDB would not write both.
    path.write_bytes(path.read_bytes().replace(b"xb_cd", b"AB_CD"))
    data = load(path, target="AB_CD", features="ab_cd")
    assert data.train.y.tolist() == (-data.train.x[:, 0]).tolist() == list(range(0, -30, -1))


def test_a_row_of_gaps_gets_a_prediction(tmp_path):
    path = save(tmp_path, ["a,b,y", *(f"5,7,{i}.5" for i in range(9))])
    _, model = trained_on(path, target="y")
    _, narrow = trained_on(path, target="y", features=("a",))
    parquet = parquet_of(tmp_path, "1")
    duckdb.sql("FROM (VALUES (1, 2), (NULL, NULL), (3, 4)) t(a, b)").write_parquet(str(parquet))
    with pytest.warns(UserWarning, match="Filled"):
        for source in (parquet, save(tmp_path, ["a,b", "1,2", ",", "", "3,4", " "])):
            x, _, names = unlabelled(model, source)
            assert x.tolist() == [[1, 2], [5, 7], [3, 4]] and list(names) == [1, 2, 3]
        for gap in ('""', ""):
            x = unlabelled(narrow, save(tmp_path, ["a", "1", gap, "3", ""])).x
            assert x.tolist() == [[1], [5], [3]]


def test_an_error_spells_out_escape_codes(tmp_path):
    with pytest.raises(ValueError) as error:
        load(save(tmp_path, changed("1015,", "\x1b[2J\x9b\u202e,")), **SERIES)
    assert str(error.value).isprintable() and r"| \x1b[2J\x9b\u202e |" in str(error.value)


def test_a_quoted_cell_may_span_lines(tmp_path):
    rows = changed("a c", '"a\r\n""c"", d"')
    assert load(save(tmp_path, rows), **SERIES).table.inputs["kind"][0] == 'a\r\n"c", d'


def test_missing_values_are_filled_from_training_alone(tmp_path):
    ages = [str(i**2) if i % 5 else ("", "NA", "#DIV/0!", ".")[i // 5 % 4] for i in range(40)]
    rows = [f"{ages[i]},{('a', 'b', '', 'NA')[i % 4]},{i},,{'pq'[i % 2]}" for i in range(40)]
    rows = ["age,kind,n,void,y", *rows, *(f"1,a,1,,{y}" for y in ("", "NA", "NaN", "#N/A", "NULL"))]
    with pytest.warns(UserWarning) as notes:
        data, model = trained_on(save(tmp_path, rows), target="y")
    assert [str(note.message) for note in notes] == [
        "Left out each row with no 'y': 5 of 45.",
        "Left out 'void', which is empty in training.",
        "Filled missing inputs: 8 in 'age', 20 in 'kind'.",
    ]
    median = np.median([i**2 for i in data.train.rows if i % 5])
    assert median != np.median([i**2 for i in range(40) if i % 5]) and data.classes == ("p", "q")
    age = [(i**2, 0) if i % 5 else (median, 1) for i in range(40)]
    x = np.c_[age, np.eye(3)[[1, 2, 0, 0] * 10], range(40)]
    np.testing.assert_array_equal(data.train.x, x)
    with pytest.warns(UserWarning):
        np.testing.assert_array_equal(labelled(model, tmp_path / "data.csv")["test"].x, x)
    with pytest.warns(UserWarning, match="1 in 'age', 1 in 'n'"):
        new = unlabelled(model, save(tmp_path, ["n,kind,age", ",b,"])).x
    assert new.tolist() == [[median, 1, 0, 0, 1, np.median(data.train.rows)]]


def test_a_declared_column_keeps_na_as_a_word(tmp_path):
    path = save(tmp_path, ["x,region", *(f"{i},{('EU', 'NA')[i % 2]}" for i in range(10))])
    assert load(path, target="region", categorical="region").classes == ("EU", "NA")


def test_a_gap_in_a_series_takes_the_last_earlier_value(tmp_path):
    gaps = (0, 5, 6, 25)
    rows = [
        "t,y,kind",
        *(f"{t},.," if t in gaps else f"{t},{t}.5,{'ab'[t % 2]}" for t in range(34)),
    ]
    with pytest.warns(UserWarning) as notes:
        data, model = trained_on(save(tmp_path, rows), target="y", time="t", window=2)
    assert str(notes[0].message) == "Left out each window with no 'y': 4 of 34."
    splits = data.train, data.val, data.test
    targets = [(split.y[split.rows] - 0.5).tolist() for split in splits]
    assert targets == [[2, 3, 4, *range(7, 24)], [24, 26, 27], list(range(28, 34))]
    # Nothing comes before the first row, so it gets the median of training.
    assert data.train.take([0, 3])[0].tolist() == [
        [[1, 0, 0, 13.5, 1], [0, 0, 1, 1.5, 0]],
        [[0, 1, 0, 4.5, 1], [0, 1, 0, 4.5, 1]],
    ]
    assert data.val.y[data.val.rows - 1].tolist() == [23.5, 24.5, 26.5]
    with pytest.warns(UserWarning):
        other = labelled(model, tmp_path / "data.csv")["test"]
    np.testing.assert_equal(other.take(slice(None)), data.test.take(slice(None)))


def test_an_old_run_keeps_the_reading_that_it_was_trained_on(tmp_path):
    rows = [f'{day:%d%m%y},"1,2",1.143,{("NA", "EU")[i % 2]}' for i, day in enumerate(WEEKS)]
    path = save(tmp_path, ["day,a,b,y", *rows, '999999,"1,2",1.143,Total'])
    old = Settings(str(path), target="y", ignore=("day",), rules=2)
    data = old.load_data()
    assert data.classes == ("EU", "NA", "Total") and data.train.x[0, 1] == 1143
    series = dataclasses.replace(old, target="b", time="day", window=2, ignore=("y",)).load_data()
    assert series.table.test_from == str(sorted(int(f"{day:%d%m%y}") for day in WEEKS)[25])


@pytest.mark.parametrize("end", ["\r\n", "\r"])
def test_a_block_of_text_may_end_anywhere(tmp_path, monkeypatch, end):
    rows = ["\ufeff" + row for row in changed("Café", '"Cafe\u0301"')]
    path = save(tmp_path, rows, end=end)
    for size in (1, len(rows[0]) + 1, 2**16):  # The second ends just after a carriage return.
        monkeypatch.setattr("jaxreg.data._csv._BLOCK", size)
        assert_is_the_series(load(path, **SERIES))
