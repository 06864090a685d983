"""Which cell is to blame: in the flagged rows, in the report and beside predictions."""

import re

import numpy as np
import pandas as pd
import pytest

import quorumfit as qf
from quorumfit.data import stash
from quorumfit.report import write_flagged, write_predictions, write_report


def related(n_columns=5, n_rows=2_000):
    """Columns that follow one factor, so that a cell can be wrong and yet ordinary alone."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n_rows, 1)) + rng.normal(0, 0.1, (n_rows, n_columns))
    return pd.DataFrame(X).add_prefix("c"), rng


def spoil(table, plan):
    """Change one cell in each of some rows. Return their columns by row, counted from 1."""
    rows, blamed = iter(np.flatnonzero(table.c0.abs().between(1.2, 2))), {}
    for name, change in plan.items():
        for _, row in zip(range(20), rows, strict=False):
            table.loc[row, name], blamed[row + 1] = change(table.loc[row, name]), name
    return blamed


def flagged(model, table, folder, **roles):
    table.to_csv(folder / "t.csv", index=False)
    write_flagged(model, folder / "f.csv", folder / "t.csv", **roles)
    return pd.read_csv(folder / "f.csv", index_col="source_row")


@pytest.mark.parametrize("n_columns", [5, 70])
@pytest.mark.parametrize(
    "model", [qf.RobustCovariance(), qf.RobustPCA(1), qf.RobustPCA(2, scale=True), qf.CellCleaner()]
)
def test_the_suspect_is_the_wrong_cell_though_it_be_ordinary_alone(model, n_columns, tmp_path):
    table, _ = related(n_columns, 1_000)
    blamed = spoil(table, {"c1": lambda _: 9999, "c3": lambda cell: -cell})
    assert flagged(model.fit(table), table, tmp_path).suspect_column[[*blamed]].to_dict() == blamed


@pytest.mark.parametrize("intercept", [True, False])
def test_a_regression_blames_the_target_unless_a_feature_is_off(tmp_path, intercept):
    table, rng = related()
    table = table.assign(free=rng.normal(5, 1, 2_000), kind=["p", "q"] * 1_000)
    table["y"] = table.c0 + 2 * table.c3 + 3 * table.free + rng.normal(0, 0.1, 2_000)
    plan = {"y": lambda y: y + 30, "c1": lambda _: 9999, "free": lambda _: 12, "c3": lambda c: -c}
    blamed = spoil(table, plan)
    found = flagged(qf.RobustRegression(intercept).fit(table, "y"), table, tmp_path)
    assert found.suspect_column[[*blamed]].to_dict() == blamed


@pytest.mark.parametrize("targets", [["tag"], ["other", "tag"]])
def test_a_classifier_blames_the_label_unless_a_feature_is_wild(tmp_path, targets):
    table, rng = related(2)
    noise = rng.logistic(0, 0.1, (2, 2_000))
    table = table.assign(tag=table.c0 > noise[0], other=table.c1 < noise[1])
    blamed = spoil(table, {"tag": lambda tag: not tag, "c1": lambda cell: -9999 * cell})
    model = qf.RobustLogisticRegression().fit(table[["c0", "c1"]], table[targets].squeeze())
    assert flagged(model, table, tmp_path).suspect_column[[*blamed]].to_dict() == blamed


def with_a_drifting_shard(shard):
    table, rng = related(2, len(shard))
    y = table.c0 + rng.normal(size=len(shard)) + 1.5 * (shard == 2) + 50 * (table.index % 50 == 0)
    return table.assign(y=y.mask(table.index % 101 == 1))


def assert_lists_the_shard(found, table, is_rejected):
    expected = np.where(table.index % 50 == 0, "outlier", "rejected shard")
    chosen = table.y.notna() & (is_rejected | (table.index % 50 == 0))
    assert found.index.tolist() == (table.index[chosen] + 1).tolist()
    assert found.flagged_as.tolist() == expected[chosen].tolist()
    assert found.suspect_column.isna().equals(found.flagged_as == "rejected shard")


def test_the_rows_of_a_rejected_shard_are_listed_with_that_reason(tmp_path):
    table = with_a_drifting_shard(site := np.arange(6_000) % 6).assign(site=site)
    model = qf.RobustRegression().fit(table, "y", shards="site")
    assert_lists_the_shard(flagged(model, table, tmp_path, shards="site"), table, site == 2)


def test_so_are_those_of_a_rejected_stretch_of_one_large_file(tmp_path, monkeypatch):
    monkeypatch.setattr(stash, "ROW_BYTES", 1_000)
    table = with_a_drifting_shard(part := np.arange(6_000) // 1_000)
    table.to_parquet(path := tmp_path / "t.parquet", row_group_size=1_000)
    write_flagged(qf.RobustRegression(n_shards=6).fit(path, "y"), tmp_path / "f.csv", path)
    assert_lists_the_shard(pd.read_csv(tmp_path / "f.csv", index_col=1), table, part == 2)


def rows_under(heading, page):
    """Return a table's cells, each as its class and its text."""
    table = page.partition(f"<h2>{heading}")[2].partition("</table>")[0]
    return [
        re.findall(r'<t[dh](?: class="(\w*)")?>([^<]*)', row) for row in table.split("<tr>")[1:]
    ]


@pytest.mark.parametrize("model", [qf.RobustCovariance(), qf.CellCleaner()])
def test_the_report_counts_bad_cells_and_maps_them(model, tmp_path):
    table, _ = related(20)
    site = np.array(list("abcde"))[np.arange(2_000) % 5]
    table.loc[site == "c", "c17"] = -999
    table.loc[[0, 1, 5], "c15"], table.loc[2, "c15"] = 50, 6000
    write_report(model.fit(table, shards=site), tmp_path / "r.html", table, shards=site)
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    counts = {row[0][1]: row[1:3] for row in rows_under("Bad cells", page)}
    assert [text for _, text in counts["shard"] + counts["all rows"]] == ["c17", "c15", "400", "4"]
    assert (counts["c"], counts["a"]) == ([("high", "400"), ("", "1")], [("", "0"), ("", "2")])
    head, *rows = rows_under("Cell map", page)
    assert [text for _, text in head[1:4]] == ["score", "c17", "c15"]
    marked = {row[0][1]: [cell for cell in row[2:4] if cell[0]] for row in rows}
    assert marked["2"] == [("low", "-999"), ("high", "6000")]
    assert marked["0"] == [("high", "50")]


@pytest.mark.parametrize("n_rows", [40, 2_000])
@pytest.mark.parametrize("is_class", [False, True])
def test_a_prediction_from_a_wild_cell_is_marked(tmp_path, is_class, n_rows):
    table, rng = related(2, n_rows)
    table["size"] = rng.lognormal(0, 1.2, n_rows)
    y = table.c0 + table["size"] / 5 + rng.normal(size=n_rows)
    model = qf.RobustLogisticRegression() if is_class else qf.RobustRegression()
    model.fit(table, y > 0 if is_class else y)
    new = pd.DataFrame({"c0": [9999, 0, np.nan], "c1": 0, "size": [1, -9999, 1]})
    pd.concat([new, table]).to_csv(tmp_path / "t.csv", index=False)
    with pytest.warns(qf.QuorumWarning, match="In 2 of .* rows a cell of c0 and size lies far"):
        write_predictions(model, tmp_path / "p.csv", tmp_path / "t.csv")
    assert pd.read_csv(tmp_path / "p.csv").suspect_column.dropna().to_dict() == {0: "c0", 1: "size"}


def test_a_column_whose_far_cells_proved_real_still_has_a_limit(tmp_path):
    rng = np.random.default_rng(0)
    size = np.append(rng.normal(10, 1, 980), rng.normal(300, 20, 20))
    model = qf.RobustRegression().fit(pd.DataFrame({"size": size}), size + rng.normal(size=1_000))
    assert not model.n_outliers_
    (path := tmp_path / "t.csv").write_text("size\n10\n350\n9999\n")
    write_predictions(model, tmp_path / "p.csv", path)
    assert pd.read_csv(tmp_path / "p.csv").suspect_column.dropna().to_dict() == {2: "size"}


def test_a_saved_cleaner_predicts_repaired_numbers(tmp_path):
    table, _ = related()
    blamed = spoil(table, {"c2": lambda cell: -cell})
    cleaner = qf.CellCleaner().fit(table)
    table.to_csv(tmp_path / "t.csv", index=False)
    write_predictions(cleaner, tmp_path / "p.csv", tmp_path / "t.csv")
    found = pd.read_csv(tmp_path / "p.csv", index_col="source_row")
    assert np.allclose(found[table.columns], cleaner.transform(table))
    assert found.suspect_column.dropna().to_dict() == blamed
