"""Turns files into shards, once they have agreed on their columns."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quorumfit.contracts import BadReply
from quorumfit.data import stash
from quorumfit.data.batches import Batch, Field, Plan, join
from quorumfit.data.census import agree, in_order
from quorumfit.data.encoding import Request
from quorumfit.data.file_portion import FilePortion
from quorumfit.data.files import Files, as_files, column_names
from quorumfit.data.memory import MemorySource
from quorumfit.data.names import find_name, fold_name
from quorumfit.data.readers import ReadError, Table
from quorumfit.data.sampling import auto_shard_count
from quorumfit.data.spread import Roster, SpreadSource

#: In a tie between files the earlier kind wins, since reading words as numbers names the cells.
_KINDS = ("number", "date", "flag", "category", "text")

Header = dict[str, str | None]  # a file's columns in order, each with its kind


class _TooLarge(Exception):
    """A file proved too large to hold."""


@dataclass(frozen=True)
class Describe:
    """Asks each file for its `Header`."""

    wanted: frozenset[str] | None  # folded names; the kinds of other columns are of no interest

    def __call__(self, shard: Any) -> Header:
        return self.header(shard.portions[0].table)

    def header(self, table: Table) -> Header:
        """Describe a file that is open."""
        names = [name for name in table.names if name]
        wanted = [name for name in names if self.wanted is None or fold_name(name) in self.wanted]
        return {**dict.fromkeys(names), **table.kinds(wanted)}

    def screen(self, answer: Header, n_rows: int | None) -> None:
        if not all(isinstance(n, str) and kind in (None, *_KINDS) for n, kind in answer.items()):
            raise BadReply("its list of columns is damaged")


class Casting:
    """Gives the files' columns their roles."""

    def __init__(self, files: Files, request: Request) -> None:
        self.notes: list[str] = []
        self._files = files
        self._kind = request.targets
        self._targets = [] if self._kind == "none" else column_names(request.y, "y")
        self._weight = column_names(request.weights, "sample_weight")
        self._group = column_names(request.labels, "shards") or column_names(
            files.shard_by, "shard_by"
        )
        if self._kind != "none" and not self._targets:
            raise ValueError('With files, pass the name of the target column, as in y="price".')
        if self._kind == "number" and len(self._targets) > 1:
            raise ValueError(f"y names {len(self._targets)} columns. Fit one model for each.")
        named = [*self._targets, *self._weight, *self._group, *(files.features or ())]
        self.describe = Describe(
            None if files.features is None else frozenset(map(fold_name, named))
        )

    def plan(self, headers: Sequence[Header]) -> Plan:
        """Settle each column's name and kind by the majority of files."""
        columns, n_holders = _merge(headers)
        files = self._files
        where = str(files.paths[0]) if len(files.paths) == 1 else "The input"

        def find(names: Sequence[str]) -> list[str]:
            known = list(columns)
            return [
                n if n in columns else known[find_name(n, known, where, ReadError)] for n in names
            ]

        targets, weight, group = map(find, (self._targets, self._weight, self._group))
        if files.features is None:
            free = [name for name in columns if name not in (*targets, *weight, *group)]
            common = [name for name in free if 2 * n_holders[name] >= len(headers)]
            features = [name for name in common if columns[name]]
            self._note("most files lack them", set(free) - set(common))
            self._note("they are empty", set(common) - set(features))
            keys = set(re.findall(r"([^/=\n]+)=[^/\n]*/", "\n".join(files.labels)))
            self._note("they are only in the names of folders", keys - set(columns))
        else:
            features = list(dict.fromkeys(find(files.features)))
        if clash := set(features) & set(targets):
            raise ValueError(f"{clash.pop()!r} is both a feature and the target. Choose one role.")
        if not any(columns.values()):
            raise ReadError(f"{where} has column names but no rows.")
        if not features:
            raise ValueError(f"{where} has no column to use as a feature.")
        if empty := [name for name in (*features, *targets, *weight, *group) if not columns[name]]:
            raise ReadError(
                f"{where} has no value in column {empty[0]!r}. Leave it out, or fill it."
            )
        kinds = {name: str(kind) for name, kind in columns.items()}
        kinds |= dict.fromkeys(find(files.categorical), "category")
        measured = weight if self._kind == "labels" else [*weight, *targets]
        kinds |= {name: "number" for name in measured if kinds[name] in ("text", "category")}
        return Plan(
            tuple(Field(name, kinds[name]) for name in features),
            tuple(Field(name, kinds[name]) for name in targets),
            self._kind == "labels",
            Field(weight[0], kinds[weight[0]]) if weight else None,
            Field(group[0], kinds[group[0]]) if group else None,
            typed=True,
        )

    def _note(self, reason: str, names: set[str]) -> None:
        if names:
            self.notes.append(f"Left out the columns {sorted(names)[:10]}, because {reason}.")


def open_files(X: Any, request: Request) -> MemorySource | SpreadSource:
    """Make a shard of each file. A lone file is divided, in memory if it fits there."""
    files = as_files(X)
    casting = Casting(files, request)
    portions, labels = [FilePortion(path, files.options) for path in files.paths], files.labels
    if len(portions) == 1:
        table = portions[0].table
        plan = casting.plan([casting.describe.header(table)])
        n_rows, n_columns = table.estimate_rows(), len(plan.numbers) + len(plan.others)
        if 8 * n_rows * n_columns <= stash.ROW_BYTES:
            with suppress(_TooLarge):  # Compression can hide a file's size.
                return _load(portions[0], plan, request, casting.notes)
        count = (
            auto_shard_count(n_rows, n_columns) if request.n_shards == "auto" else request.n_shards
        )
        portions = portions[0].split(int(count))
        labels = [f"{labels[0]}#{at + 1}" for at in range(len(portions))]
        source = SpreadSource(labels, [[portion] for portion in portions], lambda *_: plan)
    else:

        def ask(source: SpreadSource, panel: Roster) -> Plan:
            return casting.plan(list(source.canvass(panel, casting.describe, "describe").values()))

        extents = [_size(path) for path in files.paths]
        source = SpreadSource(labels, [[portion] for portion in portions], ask, extents=extents)
    source.notes = casting.notes
    return source


def _load(portion: FilePortion, plan: Plan, request: Request, notes: list[str]) -> MemorySource:
    batches: list[Batch] = []

    def read(plan: Plan) -> Iterator[Batch]:
        batches.clear()
        n_bytes = 0
        for batch in portion.batches(plan):
            n_bytes += batch.n_bytes
            if n_bytes > 1.5 * stash.ROW_BYTES:
                raise _TooLarge
            batches.append(batch)
            yield batch

    # Counting as the rows arrive refuses an identifier column before the whole file is read.
    plan, schema, _ = agree(plan, lambda census: [census.count(read(census.plan))], notes)
    labels = None
    if plan.group:
        groups = [batch.others[-1] for batch in batches]
        called = in_order(plan.group, {level for group in groups for level in group.levels})
        labels = np.concatenate(
            [np.array([*map(called.get, levels), None], object)[codes] for codes, levels in groups]
        )
    source = MemorySource(schema, join([b.encode(plan, schema) for b in batches]), labels, request)
    source.notes = notes
    return source


def _merge(headers: Sequence[Header]) -> tuple[Header, Counter[str]]:
    """Return every column with its usual kind, and how many files have each."""
    spellings = Counter(name for header in headers for name in header)
    usual = {fold_name(name): name for name, _ in reversed(spellings.most_common())}
    votes: dict[str, Counter[str | None]] = defaultdict(Counter)
    for header in headers:
        folded = Counter(map(fold_name, header))
        for name, kind in header.items():
            # Names that differ only in case are one column, unless a file has both.
            votes[usual[fold_name(name)] if folded[fold_name(name)] == 1 else name][kind] += 1
    kinds: Header = {}
    for name, vote in votes.items():
        cast = [kind for kind in _KINDS if vote[kind]]
        kinds[name] = max(cast, key=vote.__getitem__, default=None)
    return kinds, Counter({name: vote.total() for name, vote in votes.items()})


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
