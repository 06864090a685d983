"""Connects to a Dask scheduler, or starts a cluster on this machine."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_CONNECT_SECONDS = 10


@contextmanager
def connect(scheduler: str | None = None, workers: int | None = None) -> Iterator[Any]:
    """Give a value for an estimator's `engine`: None, for threads, if neither is asked for.

    Parameters
    ----------
    scheduler : str, optional
        The address of a running Dask scheduler.
    workers : int, optional
        How many worker processes to start. They listen on 127.0.0.1 only.
    """
    if scheduler is None and workers is None:
        yield None
        return
    if scheduler is not None and workers is not None:
        raise ValueError("Give either the address of a scheduler or a number of workers, not both.")
    if workers is not None and workers < 1:
        raise ValueError(f"The number of workers must be at least 1, not {workers}.")
    try:
        from distributed import Client, LocalCluster
    except ImportError:
        raise ImportError(
            'A cluster needs Dask. Install it with: pip install "dask[dataframe,distributed]"'
        ) from None
    with ExitStack() as stack:
        if workers is not None:
            cluster = LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                dashboard_address=None,
                scheduler_kwargs={"dashboard_address": "127.0.0.1:0", "dashboard": False},
                silence_logs=logging.CRITICAL,
            )
            scheduler = stack.enter_context(cluster).scheduler_address
        try:
            client = Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)
        except OSError as error:
            raise ConnectionError(
                f"No Dask scheduler answered at {scheduler} within {_CONNECT_SECONDS} s. "
                "Check the address that `dask scheduler` printed."
            ) from error
        yield stack.enter_context(client)
