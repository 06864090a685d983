"""The forms in which rows reach an estimator, each with the cost of making an array of them."""

from collections.abc import Callable
from contextlib import contextmanager
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pyarrow as pa
from distributed import wait
from pyarrow import csv, parquet

from quorumfit.engines.connect import connect

ARRAY, COMMAND_LINE, CLUSTER = "C array", "command line", "Dask, 2 workers"
N_PARTITIONS = 8


class Input(NamedTuple):
    X: Any
    y: Any
    convert: Callable | None = None  # makes the C-ordered float64 array, once
    engine: Any = None


def _array(frame):
    return np.ascontiguousarray(pd.get_dummies(frame, drop_first=True, dtype=float), dtype=float)


def _stored(case, path, write):
    if not path.exists():
        frame = case.frame() if case.y is None else case.frame().assign(y=case.y)
        write(pa.Table.from_pandas(frame), path)
    return path, None if case.y is None else "y"


def c_array(case, _):
    return Input(case.design(), case.y)


def fortran_array(case, _):
    X = np.asfortranarray(case.design())
    return Input(X, case.y, lambda: np.ascontiguousarray(X))


def float32_array(case, _):
    X = case.design().astype(np.float32)
    return Input(X, case.y, lambda: X.astype(np.float64))


def pandas_frame(case, _):
    frame = case.frame()
    convert = np.ascontiguousarray if case.codes is None else _array
    return Input(frame, case.y, lambda: convert(frame))


def polars_frame(case, _):
    import polars as pl  # Its threads would not survive a fork.

    frame = pl.from_pandas(case.frame())
    if case.codes is None:
        return Input(frame, case.y, lambda: frame.to_numpy(order="c"))
    return Input(frame, case.y, lambda: frame.to_dummies("site").to_numpy(order="c"))


def csv_file(case, folder):
    path, y = _stored(case, folder / "rows.csv", csv.write_csv)
    return Input(path, y, lambda: _array(pd.read_csv(path, engine="pyarrow")))


def parquet_file(case, folder):
    path, y = _stored(case, folder / "rows.parquet", parquet.write_table)
    return Input(path, y, lambda: _array(pd.read_parquet(path)))


def dask_array(case, _):
    rows = -(-len(case.X) // N_PARTITIONS)
    X = da.from_array(case.design(), chunks=(rows, -1), name=False).persist()
    y = None if case.y is None else da.from_array(case.y, chunks=rows, name=False).persist()
    return Input(X, y, X.compute)


INTERFACES = {
    ARRAY: c_array,
    "Fortran array": fortran_array,
    "float32 array": float32_array,
    "pandas": pandas_frame,
    "Polars": polars_frame,
    "CSV": csv_file,
    "Parquet": parquet_file,
    COMMAND_LINE: csv_file,
    "Dask, threads": dask_array,
    CLUSTER: dask_array,
}


@contextmanager
def opened(name, case, folder):
    """Give the case's rows in the form that an interface takes."""
    if name != CLUSTER:
        yield INTERFACES[name](case, folder)
        return
    with connect(workers=2) as client, client.as_current(), dask.config.set(scheduler=client):
        given = INTERFACES[name](case, folder)
        wait(given.X)
        yield given._replace(engine=client)
