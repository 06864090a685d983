"""What a process keeps of a fit's rows between rounds, so as not to load them again."""

import shutil
import sys
import tempfile
import threading
import uuid
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import IO, Any, NamedTuple

import pyarrow as pa

from quorumfit.contracts import Block
from quorumfit.data.batches import Batch, Coded, Plan, Portion
from quorumfit.data.bundles import MANY_SITES
from quorumfit.data.schema import MAX_GROUPS
from quorumfit.data.strays import StraysByColumn

ROW_BYTES = 400 * 2**20
SAMPLE_BYTES = 200 * 2**20
_WORKER_SHARE = 0.25  # of a Dask worker's memory limit; Dask starts to spill at 0.6


class _Spilled(NamedTuple):
    """A batch whose arrays are in the scratch file, as Arrow tensors."""

    offset: int
    size: int
    levels: list[list[Any] | None]  # for each of `Batch.others`
    strays: StraysByColumn


_Kept = Batch | _Spilled

_live: "weakref.WeakValueDictionary[str, Stash]" = weakref.WeakValueDictionary()


class Stash:
    """A bounded cache that lives as long as some shard of its fit does.

    Every round reads all rows, so evicting would only thrash: what came first stays. A pickled
    stash is just its name, and stands for the receiving process's own.
    """

    def __init__(self, name: str | None = None) -> None:
        self._name = name or uuid.uuid4().hex
        self._lock = threading.Lock()
        self._row_room, self._sample_room = _row_allowance(), SAMPLE_BYTES
        self._disk_room: int | None = None
        self._scratch: IO[bytes] | None = None
        self._rows: dict[Hashable, dict[Any, list[_Kept]]] = {}
        self._counts: dict[Hashable, dict[Any, int]] = {}
        self._samples: dict[Hashable, Block] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return _local_stash, (self._name,)

    def batches(self, portion: Portion, plan: Plan, group: Any = None) -> Iterator[Batch]:
        """Yield a portion's rows, or only those of one group."""
        held = self._rows.get((portion.key, plan))
        if held is None:
            yield from self._load(portion, plan, group)
            return
        for kept in held.values() if group is None else [held.get(group, [])]:
            yield from map(self._fetch, kept)

    def count(self, portion: Portion, plan: Plan, group: Any) -> int:
        """Return the number of rows that `batches` yields."""
        if (portion.key, plan) not in self._counts:
            if plan.group is None and (known := portion.peek(plan)):
                return known[0]
            return sum(map(len, self.batches(portion, plan, group)))
        return self._counts[portion.key, plan].get(group, 0)

    def sample(self, key: Hashable, draw: Callable[[], Block]) -> Block:
        """Return a sample, or a formula's terms, making the block only if it is not held."""
        if key in self._samples:
            return self._samples[key]
        block = draw()
        n_bytes = sum(array.nbytes for array in vars(block).values() if array is not None)
        with self._lock:
            if n_bytes <= self._sample_room:
                self._sample_room -= n_bytes
                self._samples[key] = block
        return block

    def _load(self, portion: Portion, plan: Plan, group: Any) -> Iterator[Batch]:
        held: dict[Any, list[_Kept]] = defaultdict(list)
        counts: dict[Any, int] = defaultdict(int)
        # Unless it is kept, a portion of many groups is read once for each of them.
        spill = portion.is_costly or plan.group is not None
        known = None if spill else portion.peek(plan)
        # Holding on to rows that must be dropped again would cost fresh memory in every round.
        whole = known is None or 8 * known[0] * len(plan.numbers) // (1 + known[1]) < self._row_room
        is_counted = True
        try:
            for mixed in portion.batches(plan):
                if group is None and plan.group and len(mixed.groups(plan).levels) > MANY_SITES:
                    # They may yet be bundled, and so fine a division costs more than a reading.
                    whole = is_counted = False
                    yield mixed
                    continue
                for label, batch in mixed.by_group(plan):
                    kept = self._keep(batch, spill) if whole else None
                    whole = kept is not None
                    if kept is not None:
                        held[label].append(kept)
                    counts[label] += len(batch)
                    if group is None or group == label:
                        yield batch
            if is_counted:
                self._counts[portion.key, plan] = counts
            if whole and self._rows.setdefault((portion.key, plan), held) is held:
                held = {}
        finally:
            freed = [
                one.n_bytes for kept in held.values() for one in kept if isinstance(one, Batch)
            ]
            with self._lock:
                self._row_room += sum(freed)

    def _keep(self, batch: Batch, spill: bool) -> _Kept | None:
        if any(isinstance(c, Coded) and len(c.levels) > MAX_GROUPS for c in batch.others):
            return None  # Such text is about to be refused, or else read again as numbers.
        with self._lock:
            if batch.n_bytes <= self._row_room:
                self._row_room -= batch.n_bytes
                return batch
            if spill:
                with suppress(OSError):  # Without a scratch file, rows are simply read again.
                    return self._spill(batch)
        return None

    def _spill(self, batch: Batch) -> _Spilled | None:
        if self._disk_room is None:
            self._disk_room = shutil.disk_usage(tempfile.gettempdir()).free // 4
        if batch.n_bytes > self._disk_room:
            return None
        if self._scratch is None:
            self._scratch = tempfile.TemporaryFile()  # noqa: SIM115  # Closed with the stash.
            weakref.finalize(self, self._scratch.close)
        offset = self._scratch.seek(0, 2)
        sink = pa.BufferOutputStream()
        for array in (
            batch.numbers,
            *(c.codes if isinstance(c, Coded) else c for c in batch.others),
        ):
            pa.ipc.write_tensor(pa.Tensor.from_numpy(array), sink)
        self._scratch.write(sink.getvalue())
        self._scratch.flush()
        self._disk_room -= batch.n_bytes
        levels = [cells.levels if isinstance(cells, Coded) else None for cells in batch.others]
        return _Spilled(offset, self._scratch.tell() - offset, levels, batch.strays)

    def _fetch(self, kept: _Kept) -> Batch:
        if isinstance(kept, Batch):
            return kept
        assert self._scratch is not None
        with self._lock:
            self._scratch.seek(kept.offset)
            source = pa.BufferReader(self._scratch.read(kept.size))
        numbers, *others = (
            pa.ipc.read_tensor(source).to_numpy() for _ in range(1 + len(kept.levels))
        )
        pairs = zip(others, kept.levels, strict=True)
        return Batch(
            numbers,
            [one if known is None else Coded(one, known) for one, known in pairs],
            kept.strays,
        )


def _local_stash(name: str) -> Stash:
    return _live.setdefault(name, Stash(name))


def _row_allowance() -> int:
    if distributed := sys.modules.get("distributed"):
        with suppress(ValueError):  # Not on a worker.
            limit = distributed.get_worker().memory_manager.memory_limit
            return int(_WORKER_SHARE * limit) if limit else ROW_BYTES
    return ROW_BYTES
