"""The Dask futures that shards are made from."""

import pickle
from collections.abc import Collection, Iterable
from typing import Any

import cloudpickle
from dask.local import get_sync
from dask.typing import Key
from distributed import Client, Future

from quorumfit.engines.worker import slots_of

#: A partition that takes more tasks than this depends on the others, as after a shuffle.
_MOST_TASKS = 100


class Inputs:
    """Holds the futures for one fit, and replaces those that a frozen worker keeps to itself."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._futures: dict[Key, Any] = {}
        self._irreplaceable: set[Key] = set()

    def of(self, shard: Any) -> list[Any]:
        """Return a shard's futures, in the order of its slots."""
        keys = _keys(shard)
        for key in keys:
            if key not in self._futures:
                if key not in self._client.futures:
                    raise ValueError("X was persisted by another client. Pass that one as engine.")
                self._futures[key] = Future(key, self._client)
        return [self._futures[key] for key in keys]

    def holders(self, shards: Iterable[Any]) -> dict[Any, list[str]]:
        """Return the workers that hold each finished future of these shards, by its key."""
        made = [one for shard in shards for one in self.of(shard) if one.status == "finished"]
        return self._client.who_has(made) if made else {}

    def unmade(self, shard: Any) -> list[Key]:
        """Return the keys of a shard's own futures that Dask has yet to make."""
        futures = zip(_keys(shard), self.of(shard), strict=True)
        return [key for key, one in futures if one.key == key and one.status == "pending"]

    def remake(self, shard: Any, lost: Collection[Key], workers: list[str]) -> bool:
        """Make a shard's `lost` futures again on other workers. Say whether all could be.

        Dask itself would do so only after five minutes, when it takes the worker for dead.
        """
        keys = [key for key in _keys(shard) if self._futures[key].key in lost]
        if not workers or not self._irreplaceable.isdisjoint(keys):
            return False
        for key in keys:
            recipe = self._client.run_on_scheduler(_tracer(), key, _MOST_TASKS)
            if recipe is None:
                self._irreplaceable.add(key)
                return False
            sealed = cloudpickle.dumps((recipe, key))  # Or Dask would take it for its own tasks.
            self._futures[key] = self._client.submit(_follow, sealed, workers=workers, pure=False)
        return True

    def release(self) -> None:
        """Let Dask free them."""
        self._futures.clear()


def _keys(shard: Any) -> list[Key]:
    return [key for slots in slots_of(shard) for key in slots]


def _tracer() -> Any:
    """Return a function that pickles by value, since the scheduler may lack quorumfit."""

    def trace(key: Key, limit: int, dask_scheduler: Any) -> dict[Key, Any] | None:
        recipe: dict[Key, Any] = {}
        unseen = [dask_scheduler.tasks[key]]
        while unseen:
            task = unseen.pop()
            is_tied = task.worker_restrictions or task.host_restrictions
            is_tied = (is_tied and not task.loose_restrictions) or task.resource_restrictions
            # A shuffle would not repeat its order of rows, and scattered data has no recipe.
            if is_tied or "barrier" in task.prefix.name or not task.run_spec or len(recipe) > limit:
                return None
            recipe[task.key] = task.run_spec
            unseen += [one for one in task.dependencies if one.key not in recipe]
        return recipe

    return trace


def _follow(sealed: bytes) -> Any:
    return get_sync(*pickle.loads(sealed))
