"""pandas, Polars and Arrow tables as input."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support import line, parameters

import quorumfit as qf
from quorumfit.data.encoding import encode


@pytest.fixture(scope="module")
def frame():
    X, y = line(300)
    y[::10] += 30
    kinds = pd.Categorical(np.resize(["pump", "fan", "valve"], 300))
    table = pd.DataFrame({"u": X[:, 0], "kind": kinds, "n": np.arange(300) % 7, "v": X[:, 1]})
    return table.assign(on=np.arange(300) % 4 == 0, y=y)


@pytest.mark.parametrize("columns", [slice(None), ["v", "u", "y"], ["n", "kind", "y"]])
def test_polars_and_arrow_give_the_fit_of_pandas(frame, columns):
    pl = pytest.importorskip("polars")
    frame = frame.loc[:, columns].assign(y=frame.y.mask(frame.index == 5))
    expected = qf.RobustRegression().fit(frame, "y")
    for table in (pl.from_pandas(frame), pa.Table.from_pandas(frame)):
        model = qf.RobustRegression().fit(table, "y")
        assert list(model.coef_names_) == list(expected.coef_names_)
        assert_allclose(parameters(model), parameters(expected))
        assert_allclose(model.predict(table), expected.predict(frame))


def test_a_polars_frame_needs_no_column_of_floats(frame):
    pl = pytest.importorskip("polars")
    X = frame[["n", "kind"]]
    model = qf.RobustRegression().fit(X, frame.y)
    assert_allclose(model.predict(pl.from_pandas(X)), model.predict(X))


@pytest.mark.skipif(pd.__version__.startswith("2."), reason="pandas 2 copies what it selects")
def test_numbers_beside_a_category_are_not_copied(frame):
    table = pd.DataFrame(frame[["u", "v"]].to_numpy(), columns=["u", "v"]).assign(kind=frame.kind)
    model = qf.RobustRegression().fit(table, frame.y)
    assert np.shares_memory(encode(model.schema_, table).numbers, table.u.to_numpy())


def test_a_declared_level_matters_only_if_it_occurs(frame):
    model = qf.RobustRegression().fit(frame, "y")
    wider = frame.assign(kind=frame.kind.cat.set_categories(["valve", "new", "pump", "fan"]))
    assert_allclose(model.predict(wider), model.predict(frame))
    wider.loc[3, "kind"] = "new"
    with pytest.raises(ValueError, match="never seen in the fit: 'new'"):
        model.predict(wider)


@pytest.mark.parametrize("named", [True, False])
def test_y_may_name_a_column_after_the_fit_as_it_may_in_it(frame, named):
    table = frame[["u", "y", "v"]]
    X = table[["u", "v"]] if named else table[["u", "v"]].to_numpy()
    for model, y in (
        (qf.RobustRegression(), table.y),
        (qf.RobustLogisticRegression(), table.y > 1),
    ):
        model.fit(X, y)
        for given in (table.assign(y=y), pa.Table.from_pandas(table.assign(y=y))):
            assert_array_equal(model.flag_outliers(given, "y"), model.flag_outliers(X, y))
            assert model.score(given, "y") == pytest.approx(model.score(X, y))
    with pytest.raises(ValueError, match="no column 'z'"):
        model.score(table, "z")
    with pytest.raises(ValueError, match="X has no names"):
        model.score(table.to_numpy(), "y")


@pytest.mark.parametrize("serials", [[45294.0, 45300.5], [45294, 45300], ["1/2/24", "3/2/24"]])
def test_a_spreadsheets_serial_numbers_do_not_pass_for_dates(frame, serials):
    days = pd.DataFrame({"day": pd.date_range("2024-01-01", periods=300)})
    model = qf.RobustRegression().fit(days, frame.y)
    assert_allclose(model.predict(days.astype(str)), model.predict(days))
    with pytest.raises(ValueError, match="'day' held dates"):
        model.predict(pd.DataFrame({"day": serials}))
