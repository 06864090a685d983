"""`quorumfit clean`: copies that differ from their files in the listed cells, and nowhere else."""

import bz2
import gzip
import json
import lzma
import re
import sys
import tracemalloc
import zipfile
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather as feather
import pyarrow.parquet as pq
import pytest
from numpy.testing import assert_allclose

import quorumfit as qf
from quorumfit.cli import main
from quorumfit.data.readers import text as text_files
from quorumfit.report import write_cleaned


@pytest.fixture(scope="module")
def table():
    rng = np.random.default_rng(0)
    z = rng.normal(size=(300, 1)) + rng.normal(0, 0.1, (300, 3))
    return pd.DataFrame({"a": (50 + 10 * z[:, 0]).round(), "b": z[:, 1].round(2), "c": z[:, 2]})


@pytest.fixture(scope="module")
def cleaner(table):
    return qf.CellCleaner().fit(table)


@pytest.fixture(scope="module")
def fills(cleaner):
    """What belongs in `a` of the row (?, 1, 1), and in `b` of (60, ?, 1)."""
    cleaned = cleaner.transform([[np.nan, 1, 1], [60, np.nan, 1]])
    assert_allclose(cleaned, [[60, 1, 1]] * 2, rtol=0.1)
    return f"{cleaned[0, 0]:g}", f"{cleaned[1, 1]:g}"


def copied(cleaner, path, **options):
    write_cleaned(cleaner, path.parent / "out", qf.Files(path, **options))
    return path.parent / "out" / path.name


def changes(folder):
    return pd.read_csv(Path(folder, "_changes.csv"), dtype=str, keep_default_na=False)


# «old» marks a cell of `a` that must change, and ‹old› one of `b`.
TEXTS = {
    "plain": "a,b,c\n«9999»,1.00,1e0\n60,‹›,+1\n050,0.,0\n",
    "no last line break": "c,b,a\r\n0,0,50\r\n1,‹NA›,60\r\n1,1,«-999»",
    "title and totals": "Survey\n\nid,a,b,c\n,kg,m,m\nx,50,0,0\ny,«9999»,1,1\nTotal,9,9,9\n,,,\n",
    "blank lines and spacers": "a,b,c\n\n50,0,0\n  \n,,\n«?»,1,1\n\n60,‹9999›,1\n",
    "quotes": 'n,a,b,c\n"x, ""y""\nz",«9999»,1,1\n5" é,"60","‹›",1\n=1+1,"«9999»",1,1\n',
    "padding": "a, b, c\n50, 0, 0\n60,  ‹9999› , 1\n«9999», 1, 1\n",
    "ragged rows": "a,b,c,\n50,0,0,\n«9999»,1,1\n60,‹›,1,,\n50,0,0,\n",
    "row names": '"a","b","c"\n"1",50,0,0\n"2",«9999»,1,1\n"3",60,‹NA›,1\n',
    "tabs and lone returns": "a\tb\tc\r50\t0\t0\r60\t‹›\t1\r«9999»\t1\t1\r",
    "decimal commas": "a;b;c\n50;0,1;0,1\n60;‹9999,5›;1,0\n«»;1,0;1,0\n",
    "decimal commas in other columns": "a;b;c\n50;0;0,1\n60;‹›;1,0\n",
}


def before_and_after(text, fills, mark="."):
    after = re.sub("‹.*?›", fills[1].replace(".", mark), re.sub("«.*?»", fills[0], text))
    return re.sub("[«»‹›]", "", text), after


@pytest.mark.parametrize("name", TEXTS)
def test_text_is_copied_byte_for_byte_but_for_the_changed_cells(cleaner, fills, tmp_path, name):
    before, after = before_and_after(TEXTS[name], fills, "," if "commas" in name else ".")
    (path := tmp_path / "t.csv").write_bytes(before.encode())
    assert copied(cleaner, path).read_bytes() == after.encode()
    assert changes(tmp_path / "out").old_value.str.strip().tolist() == re.findall(
        "[«‹](.*?)[»›]", TEXTS[name]
    )


@pytest.mark.parametrize(
    ("encoding", "mark", "given"),
    [
        ("utf-8", "\ufeff", None),
        ("cp1252", "", None),
        ("utf-16-le", "\ufeff", None),
        ("utf-16-be", "\ufeff", None),
        ("cp850", "", "cp850"),
    ],
)
def test_the_encoding_is_kept(cleaner, fills, tmp_path, encoding, mark, given):
    before, after = before_and_after(mark + TEXTS["quotes"], fills)
    (path := tmp_path / "t.csv").write_bytes(before.encode(encoding))
    assert copied(cleaner, path, encoding=given).read_bytes() == after.encode(encoding)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zst", "zip"])
def test_the_compression_is_kept(cleaner, fills, tmp_path, suffix):
    before, after = (text.encode() for text in before_and_after(TEXTS["plain"], fills))
    path = tmp_path / f"t.csv.{suffix}"
    if suffix == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("inner.csv", before)
        assert zipfile.Path(copied(cleaner, path), "inner.csv").read_bytes() == after
    elif suffix == "zst":
        path.write_bytes(pa.compress(before, "zstd"))
        assert pa.input_stream(copied(cleaner, path)).read() == after
    else:
        codec = {"gz": gzip, "bz2": bz2, "xz": lzma}[suffix]
        path.write_bytes(codec.compress(before))
        assert codec.decompress(copied(cleaner, path).read_bytes()) == after


def test_percentages_and_quoted_decimal_commas_are_written_as_their_neighbours(
    cleaner, fills, tmp_path
):
    (path := tmp_path / "t.csv").write_text("a,b,c\n50,1%,0\n60,,1\n")
    assert copied(cleaner, path).read_text().endswith(f"60,{100 * float(fills[1]):g}%,1\n")
    path.write_text('a,b,c\n50,"0,1",0\n60,,1\n')
    assert copied(cleaner, path).read_text().endswith(f'60,"{fills[1].replace(".", ",")}",1\n')


def test_json_lines_keep_their_spelling_and_gain_an_absent_key(cleaner, fills, tmp_path):
    text = '{"x": {"a": 9999}, "a":«9999», "b": 1.00, "c": 1}\n\n{"a": 60, "b": ‹null›,"c": 1e0}\n'
    before, after = before_and_after(text, fills)
    (path := tmp_path / "t.jsonl").write_text(before + '{"c": 1, "b": 1}')
    assert copied(cleaner, path).read_text() == after + f'{{"c": 1, "b": 1, "a": {fills[0]}}}'


@pytest.mark.parametrize("suffix", ["parquet", "feather"])
@pytest.mark.parametrize(
    "type_", [pa.int16(), pa.float32(), pa.decimal128(8, 1), pa.large_string()]
)
def test_typed_files_keep_their_schema_and_every_other_cell(
    cleaner, fills, tmp_path, suffix, type_
):
    def stored(first):
        columns = {
            "serial": [2**62 + 1, None, 3],
            "a": pa.array([Decimal(first), Decimal(50), Decimal(50)]).cast(type_),
            "b": [1.0, 0.0, 0.0],
            "c": [1.0, 1e-300, 0.0],
            "kind": pa.array(["x", "y", "x"]).dictionary_encode(),
            "note": ["=1", None, ""],
            "when": pa.array([1, 2, 3], pa.timestamp("ns", "Europe/Zurich")),
            "tags": pa.array([[1], [], None], pa.list_(pa.field("element", pa.int64()))),
        }
        return pa.table(columns, metadata={"origin": "survey"})

    write, read = {
        "parquet": (pq.write_table, pq.read_table),
        "feather": (feather.write_feather, feather.read_table),
    }[suffix]
    write(stored(9999), path := tmp_path / f"t.{suffix}")
    assert read(copied(cleaner, path)).equals(stored(fills[0]), check_metadata=True)


def test_a_column_without_a_type_is_filled(cleaner, fills, tmp_path):
    pq.write_table(pa.table({"a": [60], "b": [None], "c": [1]}), path := tmp_path / "t.parquet")
    assert pq.read_table(copied(cleaner, path))["b"].to_pylist() == [float(fills[1])]


def test_a_workbook_is_copied_as_text_that_no_spreadsheet_runs(cleaner, fills, tmp_path):
    rows = pd.DataFrame({"a": [9999, 50], "b": [1, 0.25], "c": [1, 0.25], "note": ["x", "@A1"]})
    rows.to_excel(path := tmp_path / "t.xlsx", index=False)
    text = copied(cleaner, path).with_name("t.xlsx.csv").read_text()
    assert text == f"a,b,c,note\n{fills[0]},1,1,x\n50,0.25,0.25,'@A1\n"


def spoiled(table, n_copies=1):
    rows = pd.concat([table] * n_copies, ignore_index=True)
    return rows.assign(a=rows.a.mask(rows.index % 7 == 0, 9999), c=rows.c.mask(rows.index % 9 == 1))


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_memory_does_not_grow_with_a_file_and_no_row_slips(
    cleaner, table, tmp_path, monkeypatch, suffix
):
    monkeypatch.setattr(text_files, "_BLOCK_BYTES", 2**14)
    monkeypatch.setattr("quorumfit.data.readers.columnar._PIECE_CELLS", 2**11)
    peaks = []
    for n_copies in (12, 12, 48):
        rows, path = spoiled(table, n_copies), tmp_path / f"t.{suffix}"
        getattr(rows, f"to_{suffix}")(path, index=False)
        tracemalloc.start()
        copy = copied(cleaner, path)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]
    expected, listed = cleaner.transform(rows), changes(tmp_path / "out")
    assert_allclose(getattr(pd, f"read_{suffix}")(copy), expected)
    at, columns = np.nonzero((expected != rows).to_numpy())
    assert listed.source_row.astype(int).tolist() == (at + 1).tolist()
    assert listed.column.tolist() == rows.columns[columns].tolist()
    assert_allclose(listed.new_value.astype(float), expected.to_numpy()[at, columns])


@pytest.fixture
def clean(table, tmp_path, monkeypatch):
    """Run the command beside a folder `raw` of three files. Return its error, if it has one."""
    monkeypatch.chdir(tmp_path)
    for at, name in enumerate(["a.csv", "b.csv", "site=3/c.csv"]):
        Path("raw", name).parent.mkdir(exist_ok=True)
        rows = spoiled(table)[at::3].assign(name=[f"row {n}" for n in range(100)], zip="01234")
        rows.assign(zip=rows.zip.mask(rows.index > 10, "98765")).to_csv(f"raw/{name}", index=False)

    def run(words):
        monkeypatch.setattr(sys, "argv", ["quorumfit", "clean", *words.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code

    return run


def contents(folder):
    return {p.relative_to(folder): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()}


def test_the_command_writes_copies_a_list_and_the_usual_outputs(clean, capsys):
    before = contents("raw")
    assert not clean("raw -o new/out --json --save new/out/m.qf --report r.html --flagged f.csv")
    record, listed = json.loads(capsys.readouterr().out), changes("new/out")
    assert contents("raw") == before
    assert set(contents("new/out")) == {*before, Path("_changes.csv"), Path("m.qf")}
    assert listed.groupby(["column", "old_value", "reason"]).size().to_dict() == {
        ("a", "9999.0", "wrong"): 43,
        ("c", "", "missing"): 34,
    }
    assert (record["columns"]["a"]["flagged"], record["columns"]["c"]["missing"]) == (43, 34)
    assert pd.read_csv("f.csv").suspect_column.tolist() == ["a"] * 43
    assert "The cell to blame is in a." in Path("r.html").read_text(encoding="utf-8")
    assert qf.RobustRegression().fit(qf.Files("new/out", features=["a", "b"]), "c").n_rows_ == 300
    assert not clean("raw -o again --model new/out/m.qf")
    assert contents("again").items() <= contents("new/out").items()
    assert "takes no option of a fit" in clean("raw -o again --model new/out/m.qf --seed 3")


def test_gaps_and_unchosen_columns_can_be_left(clean):
    assert not clean("raw -o out --keep-gaps")
    assert set(changes("out").reason) == {"wrong"}
    assert not clean("raw -o out --features b,c")
    assert set(changes("out").column) == {"c"}


def test_no_input_is_ever_overwritten(clean):
    Path("link").symlink_to("raw")
    Path("hard").mkdir()
    Path("hard/b.csv").hardlink_to("raw/a.csv")
    before = contents(".")
    for words in ("-o raw", "-o link", "-o hard", "-o raw/new/..", "-o out --flagged raw/a.csv"):
        assert "would overwrite the input" in clean(f"raw {words}")
    assert "raw/a.csv is a file" in clean("raw -o raw/a.csv")
    assert "would overwrite the output" in clean("raw -o out --save out/a.csv")
    assert contents(".") == before


def test_a_copy_is_as_private_as_its_file(clean):
    Path("raw/a.csv").chmod(0o600)
    assert not clean("raw -o out")
    assert [Path("out", name).stat().st_mode & 0o77 for name in ("a.csv", "_changes.csv")] == [0, 0]


def test_a_damaged_file_gets_no_copy_and_is_an_error(clean, cleaner):
    assert not clean("raw -o out")
    Path("raw/b.csv").write_text(Path("raw/b.csv").read_text() + "1,2\n")
    assert "There is no copy of b.csv" in clean("raw -o new")
    assert set(changes("new").source_file) == {"a.csv", "site=3/c.csv"}
    before = contents("out")
    with pytest.raises(ValueError, match="line 102 has 2 cells"):
        write_cleaned(cleaner, "out", "raw")
    assert contents("out") == before


def test_other_models_and_inputs_are_refused(cleaner, table, tmp_path):
    with pytest.raises(TypeError, match="reads files"):
        write_cleaned(cleaner, tmp_path, table)
    with pytest.raises(TypeError, match="needs a CellCleaner"):
        write_cleaned(qf.RobustCovariance().fit(table), tmp_path, "t.csv")
