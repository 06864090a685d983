"""The arena benchmark, on a small table of its own."""

import importlib
import json

import numpy as np
import pandas as pd
import pytest


@pytest.fixture
def arena():
    pytest.importorskip("resource", reason="the benchmarks run on Unix only")
    pytest.importorskip("psutil")
    importlib.import_module("benchmarks.arena.scoring")
    return importlib.import_module("benchmarks.arena")


@pytest.fixture
def table(arena, tmp_path):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(10, 2, (600, 2)), columns=["a", "b"])
    frame["kind"], frame["town"] = rng.choice(list("uv"), 600), rng.choice(list("ABCDEFGH"), 600)
    frame["y"] = 2 * frame.a - 0.5 * frame.b + (frame.kind == "v") + rng.normal(size=600)
    frame.to_parquet(tmp_path / "made.parquet")
    index = {"made": {"target": "y", "site": "town"}, "other": {"job": "classification"}}
    (tmp_path / "index.json").write_text(json.dumps(index))
    (only,) = arena.tables.read_tables(tmp_path)
    return only


def test_spoiling_changes_a_minority_of_the_rows_of_a_copy(arena, table):
    X, y = table.X.copy(), table.y.copy()
    versions = arena.tables.versions(table, seed=0)
    assert list(versions) == list(arena.tables.SPOILINGS)
    for kind, version in versions.items():
        share = (version.X.ne(X).any(axis=1) | (version.y != y)).mean()
        assert share == 0 if kind.startswith("unspoiled") else 0 < share < 0.4
    assert table.X.equals(X)
    assert np.array_equal(table.y, y)


def test_least_squares_is_right_until_the_table_is_spoiled(arena, table):
    fits = arena.scoring.compete([table], ["quorumfit", "least squares"], seed=0)
    right, n_fits = arena.scoring.count_right(fits)
    assert right["quorumfit"].equals(n_fits)
    assert list(right.loc[["unspoiled", "wrong units"], "least squares"]) == [1, 0]


def test_missing_predictions_are_never_right(arena, table):
    assert arena.scoring.regret(table, np.full(len(table.y), np.nan)) == np.inf
