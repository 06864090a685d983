"""What the engine asks a Dask scheduler about its workers."""

from typing import Any

import dask
from distributed import Client


def offered_threads(client: Client) -> dict[str, int]:
    """Return the threads of each worker, by address, within any `dask.annotate(workers=...)`."""
    annotations = dask.get_annotations()
    named = annotations.get("workers")
    if named is None or callable(named) or annotations.get("allow_other_workers"):
        return client.nthreads()
    named = set(named) if isinstance(named, list | tuple | set) else {named}
    return {
        address: worker["nthreads"]
        for address, worker in _workers(client).items()
        if named & {address, address.partition("://")[2], worker["host"], worker["name"]}
    }


def silences(client: Client) -> dict[str, float]:
    """Return for how many seconds each worker has missed its heartbeats.

    It is measured against the latest one heard, since the scheduler's clock is not ours.
    """
    seen = {address: worker["last_seen"] for address, worker in _workers(client).items()}
    latest = max(seen.values(), default=0)
    interval = 1 + len(seen) / 100  # Dask slows the heartbeats of a large cluster.
    return {address: max(latest - time - interval, 0) for address, time in seen.items()}


def busy_workers(client: Client) -> set[str]:
    """Return the workers that have tasks, ours or anyone's."""
    return {address for address, keys in client.processing().items() if keys}


def _workers(client: Client) -> dict[str, Any]:
    return client.scheduler_info(n_workers=-1)["workers"]
