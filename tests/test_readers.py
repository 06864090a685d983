import gzip
import io
import os
import pickle
import time
import zipfile
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from quorumfit.data.readers import AmbiguousError, ReadError, ReadOptions, open_table
from quorumfit.data.readers import text as text_files
from quorumfit.data.schema import Column

HEAD = "when,temp,site\n"
BODY = "2024-01-15,1.5,Köln\n2024-02-03,-2.125,Paris\n2024-03-20,1234.5,Paris\n"
CLEAN = HEAD + BODY
EXPECTED = {
    "when": [datetime(2024, 1, 15), datetime(2024, 2, 3), datetime(2024, 3, 20)],
    "temp": [1.5, -2.125, 1234.5],
    "site": ["Köln", "Paris", "Paris"],
}
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(path, names=None, **options):
    table = pickle.loads(pickle.dumps(open_table(path, ReadOptions(**options))))
    columns = table.describe(names or [name for name in table.names if name])
    return pa.concat_tables(piece.values for piece in table.pieces(columns)).to_pydict()


@pytest.fixture
def save(tmp_path):
    def write(content, name="table.csv"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tmp_path / name

    return write


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 512)
    monkeypatch.setattr(text_files, "_HEAD_BYTES", 256)


def with_dates(*dates):
    rows = zip(dates, BODY.splitlines(), strict=True)
    return HEAD + "".join(f"{date}{row[10:]}\n" for date, row in rows)


SPELLINGS = {
    "clean": CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "no last line end": CLEAN[:-1],
    "tabs": CLEAN.replace(",", "\t"),
    "bars": CLEAN.replace(",", "|"),
    "spaces": CLEAN.replace(",", " "),
    "padded": CLEAN.replace(",", " , "),
    "quoted after a space": CLEAN.replace(",Köln", ', "Köln"'),
    "decimal commas": GERMAN,
    "quoted decimal commas": '"' + GERMAN.replace(";", '","').replace("\n", '"\n"')[:-1],
    "thousands points": GERMAN.replace("1234", "1.234"),
    "thousands spaces": GERMAN.replace("1234", "1\u202f234"),
    "thousands commas": CLEAN.replace("1234.5", '"1,234.5"'),
    "currency": CLEAN.replace("1234.5", '"$1,234.50"'),
    "percent": CLEAN.replace("1.5", "150%"),
    "typeset minus": CLEAN.replace("-2.125", "−2.125"),
    "accountant's minus": CLEAN.replace("-2.125", "(2.125)"),
    "decomposed accents": CLEAN.replace("ö", "o\u0308"),
    "nul padding": CLEAN.replace("Paris", "Paris\0"),
    **{name: CLEAN.encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "cp1252")},
    "title": "Readings, spring\n\n" + CLEAN,
    "padded title": "Readings,,\n,,\n" + CLEAN,
    "notes": "# Exported: 2024-04-01\n# Rows: 3\n" + CLEAN,
    "sep line with a rare mark": "sep=:\n" + CLEAN.replace(",", ":"),
    "group names": "Details,Values,\n" + CLEAN,
    "units": HEAD + "UTC,°C,\n" + BODY,
    "sep line": "sep=;\n" + GERMAN,
    "blank rows": CLEAN.replace("Köln\n", "Köln\n\n   \n") + ",,\n,,\n\n",
    "totals": CLEAN + "Total,1233.875,\n",
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "a trailing separator on one row": CLEAN.replace("Köln\n", "Köln,,\n \n"),
    "trailing separators below the header": HEAD + BODY.replace("\n", ",\n"),
    "row names of R": HEAD + "".join(f"r{i},{row}\n" for i, row in enumerate(BODY.splitlines())),
    "cased names": " WHEN,Temp ,Site\n" + BODY,
    "day first": with_dates("15/01/2024", "03/02/2024", "20/03/2024"),
    "month first": with_dates("1/15/24", "2/3/24 12:00 AM", "3/20/24"),
    "dotted dates": with_dates("15.01.2024", "03.02.2024 00:00", "20.03.2024"),
    "month names": with_dates("15 Jan 2024", "03-Feb-2024", '"March 20, 2024"'),
    "time zones": with_dates("2024-01-15T01:00+01:00", "2024-02-03T00:00Z", "2024/03/20"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_everyday_spellings_give_the_clean_values(save, spelling):
    assert read(save(SPELLINGS[spelling]), list(EXPECTED)) == EXPECTED


def test_other_formats_give_the_clean_values(save, tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    pd.DataFrame(EXPECTED, index=[7, 8, 3]).to_parquet(tmp_path / "t.parquet")
    book = openpyxl.Workbook()
    for row in (["Readings"], [], list(EXPECTED), *zip(*EXPECTED.values(), strict=True)):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    packed = save(gzip.compress(GERMAN.encode("utf-16")), "T.CSV.GZ")
    for path in (packed, tmp_path / "t.parquet", tmp_path / "t.xlsx"):
        assert read(path) == EXPECTED

    other = book.create_sheet("Other")
    other.append(["Read me"])
    book.save(tmp_path / "notes.xlsx")
    assert read(tmp_path / "notes.xlsx") == EXPECTED
    for row in (["a", "b", "c"], [1.234, "1.234", "0,5"], [5.678, "5.678", "2"]):
        other.append(row)
    book.save(tmp_path / "two.xlsx")
    with pytest.raises(AmbiguousError, match="sheet='Sheet'"):
        read(tmp_path / "two.xlsx")
    assert read(tmp_path / "two.xlsx", sheet="Sheet") == EXPECTED
    typed = {"a": [1.234, 5.678], "c": [0.5, 2]}
    assert read(tmp_path / "two.xlsx", ["a", "c"], sheet="Other") == typed


def test_missing_values_have_many_spellings_but_none_is_a_level(save):
    text = "x,dose\n1,None\n n/a ,NA\n#DIV/0!,low\n-,\n2,low\n-999,low\n"
    assert read(save(text), missing=("-999",)) == {
        "x": [1, None, None, None, 2, None],
        "dose": ["None", None, "low", None, "low", "low"],
    }


@pytest.mark.parametrize(
    ("text", "option", "values"),
    [
        ("a;b\n1.234;1\n5.678;2\n", {"decimal": ","}, [1234, 5678]),
        ('a,b\n"1,234",1\n12,2\n', {"decimal": "."}, [1234, 12]),
        ("a,b\n01/02/2024,1\n", {"date_order": "dmy"}, [datetime(2024, 2, 1)]),
    ],
)
def test_an_ambiguous_file_names_the_option_that_settles_it(save, text, option, values):
    with pytest.raises(AmbiguousError, match=f"column 'a'.*{next(iter(option))}="):
        read(save(text))
    assert read(save(text), **option)["a"] == values


def test_a_neighbouring_column_settles_the_decimal_mark(save):
    assert read(save("a;b\n1.234;0,5\n5.678;2\n"), ["a"]) == {"a": [1234, 5678]}
    assert read(save('a,b\n1.234,"0,5"\n5.678,2\n'), ["a"]) == {"a": [1234, 5678]}
    assert read(save('a,b\n1.234,"x, y"\n5.678,z\n'), ["a"]) == {"a": [1.234, 5.678]}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    ("early", "late", "first", "last"),
    [
        ("1", "2,6", 1, 2.6),
        ("1.234", "1.234,5", 1234, 1234.5),
        ("", "7", None, 7),
        ("01/02/2024", "13/02/2024", datetime(2024, 2, 1), datetime(2024, 2, 13)),
        ("Paris", "Köln", "Paris", "Köln"),
    ],
)
def test_evidence_late_in_a_file_counts(save, early, late, first, last):
    text = "a;b\n" + f"{early};1\n" * 2000 + f"{late};1\n"
    assert read(save(text.encode("cp1252")))["a"] == [first] * 2000 + [last]


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("line", [2, 700])
def test_a_stray_word_is_named_with_its_line(save, line):
    rows = ["a,b", *["1.5,2"] * 900]
    rows[line - 1] = "offline,2"
    path = save("\n".join(rows))
    pieces = list(open_table(path).pieces([Column("a")]))
    (strays,) = [piece.strays["a"] for piece in pieces if piece.strays]
    assert (strays.count, strays.places) == (1, {"offline": f"line {line} of table.csv"})
    assert read(path)["a"] == [1.5] * (line - 2) + [None] + [1.5] * (901 - line)
    told = open_table(path, ReadOptions(missing=("offline",)))
    assert not any(piece.strays for piece in told.pieces([Column("a")]))


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        ("", "t.csv", "is empty"),
        (CLEAN + "2024-04-01,3", "t.csv", "line 5 has 2 cells"),
        ("1,2\n3,5\n", "t.csv", "header=0"),
        ("a,a\n1,2\n", "t.csv", "several columns named 'a'"),
        (gzip.compress(CLEAN.encode() * 50)[:-20], "t.csv.gz", "cut short"),
        ("PAR1", "t.parquet", "cut short"),
        (CLEAN, "t.xlsx", "not a workbook"),
        *((CLEAN, f"t.{suffix}", "damaged") for suffix in ("csv.zip", "csv.xz", "feather")),
        ('{"a": 1}\n\n{"a": 2', "t.jsonl", "line 3 is not one JSON object"),
        ('{"a": [1, 2]}', "t.jsonl", "'a' holds lists or records"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",  # Gzip's bytes hold the time.
)
def test_a_damaged_file_is_refused_with_the_cause(save, content, name, message):
    with pytest.raises(ReadError, match=message):
        read(save(content, name))


def test_a_pipe_is_refused_without_waiting_for_it(tmp_path):
    os.mkfifo(tmp_path / "t.csv")
    with pytest.raises(ReadError, match="is a pipe"):
        read(tmp_path / "t.csv")


def test_headers_that_look_like_data(save):
    assert read(save("1,2\n3,5\n"), header=0) == {"x0": [1, 3], "x1": [2, 5]}
    assert read(save("1100,1102\n3,5\n"), header=1) == {"1100": [3], "1102": [5]}
    assert read(save("0,1\n3,5\n")) == {"0": [3], "1": [5]}
    assert read(save("value\n1.5\n2\n")) == {"value": [1.5, 2]}


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("temp\n0,25\n-1,5\n2,75\n", {"temp": [0.25, -1.5, 2.75]}),
        ("temp\n1\n2,5\n3\n", {"temp": [1, 2.5, 3]}),
        ("wind speed\n2\n8.5\n", {"wind speed": [2, 8.5]}),
        ("Sales, spring\n\nprice\n2\n8.5\n", {"price": [2, 8.5]}),
        ("when\n2021-11-10 05:28\n", {"when": [datetime(2021, 11, 10, 5, 28)]}),
        ('"x"\n"1" 0.5\n"2" 7\n"3" 1\n', {"x": [0.5, 7, 1]}),
        ("x\n0.5,\n7,\n", {"x": [0.5, 7]}),
        (",x\n0,0.5\n1,7\n", {"x": [0.5, 7]}),
        ("a b\n1,5 2,5\n3,5 4\n", {"a": [1.5, 3.5], "b": [2.5, 4]}),
        (
            "read at,cost ($)\n09/21/2021 03:51 PM,4.5\n04/25/2021 09:20 AM,6\n",
            {
                "read at": [datetime(2021, 9, 21, 15, 51), datetime(2021, 4, 25, 9, 20)],
                "cost ($)": [4.5, 6],
            },
        ),
        ("sep=é\na;b\n1;2\n3;4\n", {"a": [1, 3], "b": [2, 4]}),
    ],
)
def test_a_comma_or_space_inside_cells_is_not_taken_for_the_separator(save, text, values):
    assert read(save(text)) == values


def test_many_notes_above_a_table_do_not_choose_its_separator(save):
    text = "# Checked, and found right\n" * 45 + "a;b\n" + "1,5;2\n" * 60
    assert read(save(text)) == {"a": [1.5] * 60, "b": [2] * 60}


def test_a_workbook_keeps_its_types_whatever_the_options_for_text(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    for row in ([], ["day", "took", "x", "site"], [45294, timedelta(hours=26), 1.234, "Köln"]):
        book.active.append(row)
    book.active["A3"].number_format = "d-mmm-yy"
    book.save(tmp_path / "t.xlsx")
    expected = {"day": [datetime(2024, 1, 3)], "took": [93_600], "x": [1.234], "site": ["Köln"]}
    for options in ({}, {"separator": ";", "decimal": ",", "encoding": "cp1252", "header": 2}):
        assert read(tmp_path / "t.xlsx", **options) == expected


def test_serial_numbers_among_dates_are_named(save):
    with pytest.raises(ReadError, match=r"'45294' \(line 3 of table.csv\).*serial"):
        read(save(with_dates("2024-01-15", "45294", "2024-03-20")))


@pytest.mark.parametrize("damage", [b"\xe2", b"}"])
def test_damage_to_a_parquet_files_notes_is_named(tmp_path, damage):
    table = pa.table({"a": [1.0]}).replace_schema_metadata({"pandas": b'{"columns": ' + damage})
    pq.write_table(table, tmp_path / "t.parquet")
    with pytest.raises(ReadError, match="damaged"):
        read(tmp_path / "t.parquet")


def test_a_mistyped_name_gets_a_suggestion(save):
    with pytest.raises(ReadError, match="Did you mean 'temp'"):
        read(save(CLEAN), ["tmep"])


def test_original_cells_come_as_typed(save):
    (piece,) = open_table(save(GERMAN)).pieces([Column("temp")], original=True)
    assert piece.values.column_names == ["temp"]
    assert piece.original["temp"].to_pylist() == ["1,5", "-2,125", "1234,5"]
    assert piece.original.column_names == list(EXPECTED)


@given(st.lists(st.text('ab,;"\n ', max_size=8), min_size=1, max_size=20), st.integers(1, 9))
def test_parts_hold_every_row_once_whatever_is_quoted(tmp_path_factory, notes, n_parts):
    path = tmp_path_factory.mktemp("parts") / "t.csv"
    notes = [f"x{note}x" for note in notes] * 20
    pd.DataFrame({"n": np.arange(len(notes)) + 0.5, "note": notes}).to_csv(path, index=False)
    table = open_table(path)
    pieces = [
        piece.values
        for part in table.split(n_parts)
        for piece in table.pieces([Column("n"), Column("note", "text")], part)
    ]
    assert pa.concat_tables(pieces).to_pydict() == {
        "n": (np.arange(len(notes)) + 0.5).tolist(),
        "note": notes,
    }


@pytest.mark.usefixtures("small_blocks")
def test_pieces_stay_small_though_a_cell_has_a_lone_quote(save):
    table = open_table(save('n,part\n1,5" pipe\n' + "2,valve\n" * 2000))
    sizes = [len(piece.values) for piece in table.pieces([Column("n")])]
    assert sum(sizes) == 2001
    assert max(sizes) < 200


@pytest.mark.parametrize("suffix", ["csv.zip", "csv.xz", "jsonl", "ndjson.gz", "feather"])
def test_archives_json_lines_and_feather_give_the_clean_values(tmp_path, suffix):
    frame, path = pd.DataFrame(EXPECTED), tmp_path / f"t.{suffix}"
    if "json" in suffix:
        frame.to_json(path, orient="records", lines=True, date_format="iso")
    else:
        frame.to_feather(path) if suffix == "feather" else frame.to_csv(path, index=False)
    assert read(path) == EXPECTED


def test_what_polars_writes_gives_the_clean_values(tmp_path):
    pl = pytest.importorskip("polars")
    for site in (pl.String, pl.Categorical, pl.Enum(["Paris", "Köln"])):
        frame = pl.DataFrame(EXPECTED, schema_overrides={"site": site})
        for name in ("ipc", "parquet", "ndjson"):
            getattr(frame, f"write_{name}")(tmp_path / f"t.{name}")
            assert read(tmp_path / f"t.{name}") == EXPECTED


def test_an_archive_must_hold_one_file(save):
    def packed(*names):
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            for name in names:
                archive.writestr(name, CLEAN)
        return save(content.getvalue(), "t.zip")

    assert read(packed("export/", "export/t.csv", "__MACOSX/export/._t.csv")) == EXPECTED
    with pytest.raises(ReadError, match="holds 2 files"):
        read(packed("a.csv", "b.csv"))


def test_json_lines_may_mix_types_and_omit_keys(save):
    lines = '{"a": 1.234, "b": true}\n{"a": "2,5"}\n{"b": false, "a": "err", "c": "NA"}\n{"a": 4}'
    assert read(save(lines, "t.jsonl"), ["a", "b"]) == {
        "a": [1.234, 2.5, None, 4],
        "b": [True, None, False, None],
    }


def test_a_workbooks_totals_and_words_are_no_values(tmp_path):
    openpyxl = pytest.importorskip("openpyxl")
    book = openpyxl.Workbook()
    rows = [["a", "b"], [1.5, 1], ["err", 2], [2.5, 3], [3.5, 4], [], ["Total", 10]]
    for row in rows:
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    (piece,) = open_table(tmp_path / "t.xlsx").pieces([Column("a")])
    assert piece.values["a"].to_pylist() == [1.5, None, 2.5, 3.5]
    assert piece.strays["a"].places == {"err": "line 3 of t.xlsx"}


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize(
    "changes",
    [
        {101: '1,2,"open'},
        {101: '1,"2,open'},
        {1: 'a,b,"note'},
        {1001: '1,2,"cut sh'},
        {101: '1,2,"open', 500: '1,2,"quoted, as usual"'},
        {101: '1,2,"open', 500: '1,2,5"'},
        {101: '1,2,"', 102: '1,2,"'},
    ],
    ids=str,
)
def test_a_quote_that_would_swallow_rows_is_named(save, changes):
    lines = dict(enumerate(["a,b,note", *["1,2,fine"] * 1000], 1)) | changes
    with pytest.raises(ReadError, match=f"line {min(changes)} opens a quote"):
        read(save("\n".join(lines.values())))


@pytest.mark.parametrize("note", ["x" * 200_000, "a, b\n" * 300_000], ids=["a line", "many"])
@pytest.mark.parametrize("row", [0, 150])
def test_a_long_cell_is_read(tmp_path, note, row):
    notes = [note.strip() if at == row else "short" for at in range(200)]
    pd.DataFrame({"n": range(200), "note": notes}).to_csv(tmp_path / "t.csv", index=False)
    assert read(tmp_path / "t.csv") == {"n": list(range(200)), "note": notes}


@pytest.mark.parametrize("above", ["", "a,b\n1,2\n", "a,b\n" + "1,2\n" * 20_000 + '1,"'], ids=len)
def test_an_endless_row_is_refused_at_once(save, above):
    path = save(above.encode() + b"7" * (text_files.MAX_ROW_BYTES + 1))
    start = time.process_time()
    with pytest.raises(ReadError, match=f"line {above.count(chr(10)) + 1} is over 64 MB"):
        read(path)
    assert time.process_time() - start < 2
    path.unlink()


@pytest.mark.parametrize("spelling", ["%d/%m/%y", "%m/%d/%y %H:%M", "%d-%b-%y"])
def test_two_digit_years_are_of_the_past_or_the_near_future(save, spelling):
    def as_read(first, last, **options):
        dates = [datetime(year, 3, 25) for year in range(first, last + 1)]
        text = "".join(f"{day:{spelling}},1\n" for day in dates)
        return read(save(f"born,n\n{text}"), **options)["born"] == dates

    now = date.today().year
    assert as_read(now - 77, now - 59)
    assert as_read(now - 85, now)
    assert as_read(now - 2, now + 5)
    for first, last in ((now - 95, now - 20), (now, now + 30)):
        with pytest.raises(AmbiguousError, match=rf"in {now - 90} or {now + 10}.*latest_year="):
            as_read(first, last)
        assert as_read(first, last, latest_year=last)
