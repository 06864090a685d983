"""Turns files into shards, once they have agreed on their columns."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from quorumfit.contracts import BadReply
from quorumfit.data import stash
from quorumfit.data.batches import Batch, Plan, join
from quorumfit.data.census import agree, in_order
from quorumfit.data.encoding import Request
from quorumfit.data.file_portion import FilePortion
from quorumfit.data.files import Files, as_files, column_names
from quorumfit.data.memory import MemorySource
from quorumfit.data.names import find_name, fold_name
from quorumfit.data.readers import ReadError, Table
from quorumfit.data.sampling import auto_shard_count
from quorumfit.data.schema import Column, Kind
from quorumfit.data.spread import Roster, SpreadSource

#: In a tie between files the earlier kind wins, since reading words as numbers names the cells.
_KINDS: tuple[Kind, ...] = ("number", "date", "flag", "category", "text")


@dataclass(frozen=True)
class Header:
    """One file's columns in order."""

    columns: list[Column]
    implied: list[str]  # as in `Table.implied`
    index: tuple[str, ...]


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
        known = {column.name: column for column in table.describe(wanted)}
        columns = [known.get(name, Column(name, "empty")) for name in names]
        return Header(columns, table.implied, table.index)

    def screen(self, answer: Header, n_rows: int | None) -> None:
        names = [*answer.implied, *answer.index, *(column.name for column in answer.columns)]
        kinds = {column.kind for column in answer.columns}
        if not (all(isinstance(name, str) for name in names) and kinds <= {"empty", *_KINDS}):
            raise BadReply("its list of columns is damaged")


class Roles:
    """Gives the files' columns their roles."""

    def __init__(self, files: Files, request: Request) -> None:
        self.notes = files.notes
        self._files = files
        self._kind, self._formula = request.targets, request.formula
        self._targets = [] if self._kind == "none" else column_names(request.y, "y")
        self._weight = column_names(request.weights, "sample_weight")
        self._exposure = column_names(request.exposure, "exposure")
        self._bundling = request.bundling
        self._group = column_names(request.labels, "shards") or column_names(
            files.shard_by, "shard_by"
        )
        if self._kind != "none" and not self._targets:
            raise ValueError('With files, pass the name of the target column, as in y="price".')
        if self._kind == "number" and len(self._targets) > 1:
            raise ValueError(f"The target is {len(self._targets)} columns. Fit one model for each.")
        mentioned = self._formula and self._formula.mentioned
        self._features = files.features if mentioned is None else []
        named = [*self._targets, *self._weight, *self._exposure, *self._group]
        named += [*(mentioned or ()), *(self._features or ())]
        is_any = self._features is None or (self._formula and mentioned is None)
        self.describe = Describe(None if is_any else frozenset(map(fold_name, named)))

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

        roles = self._targets, self._weight, self._exposure, self._group
        targets, weight, exposure, group = map(find, roles)
        filled = {name for name, column in columns.items() if column.kind != "empty"}
        if self._features is None:
            taken = {*targets, *weight, *exposure, *group}
            implied = {name for header in headers for name in header.implied}
            free = [name for name in columns if name not in taken and name not in implied]
            common = [name for name in free if 2 * n_holders[name] >= len(headers)]
            features = [name for name in common if name in filled]
            self._note("most files lack them", set(free) - set(common))
            self._note("they are empty", set(common) - filled)
            self._note("they are the index", {n for h in headers for n in h.index} - taken)
        else:
            features = list(dict.fromkeys(find(self._features)))
        if clash := set(features) & set(targets):
            raise ValueError(f"{clash.pop()!r} is both a feature and the target. Choose one role.")
        if not filled:
            raise ReadError(f"{where} has column names but no rows.")
        if not (features or self._formula):
            raise ValueError(f"{where} has no column to use as a feature.")
        # Every row has a shard, so there NA is a name.
        words = [name for name in group if columns[name].kind in ("text", "empty")]
        for name in (*words, *find(files.categorical)):
            columns[name] = replace(columns[name], kind="category")
        formula, chosen = self._formula, None
        if formula:
            formula, chosen = formula.bound([*columns], features, columns.__getitem__, where)
            features = [str(column.name) for column in chosen]
        if empty := [n for n in (*features, *targets, *weight, *exposure) if n not in filled]:
            raise ReadError(
                f"{where} has no value in column {empty[0]!r}. Leave it out, or fill it."
            )
        measured = weight if self._kind == "labels" else [*weight, *exposure, *targets]
        columns |= {name: Column(name) for name in measured if columns[name].is_words}
        return Plan(
            tuple(chosen or (columns[name] for name in features)),
            tuple(columns[name] for name in targets),
            self._kind == "labels",
            columns[weight[0]] if weight else None,
            replace(columns[group[0]]) if group else None,
            in_files=True,
            exposure=columns[exposure[0]] if exposure else None,
            bundling=self._bundling,
            formula=formula,
        )

    def _note(self, reason: str, names: set[str]) -> None:
        if names:
            self.notes.append(f"Left out the columns {sorted(names)[:10]}, because {reason}.")


def open_files(X: Any, request: Request) -> MemorySource | SpreadSource:
    """Make a shard of each file. A lone file is divided, in memory if it fits there."""
    files = as_files(X)
    roles = Roles(files, request)
    portions, labels = [files.portion(path) for path in files.paths], files.labels
    if len(portions) == 1:
        table = portions[0].table
        plan = roles.plan([roles.describe.header(table)])
        n_rows, n_columns = table.estimate_rows(), len(plan.numbers) + len(plan.others)
        if 8 * n_rows * n_columns <= stash.ROW_BYTES:
            with suppress(_TooLarge):  # Compression can hide a file's size.
                return _load(portions[0], plan, request, roles.notes)
        count = (
            auto_shard_count(n_rows, n_columns) if request.n_shards == "auto" else request.n_shards
        )
        portions = portions[0].split(int(count))
        labels = [f"{labels[0]}#{at + 1}" for at in range(len(portions))]
        source = SpreadSource(labels, [[portion] for portion in portions], lambda *_: plan)
        source.is_dealt = True
    else:

        def ask(source: SpreadSource, panel: Roster) -> Plan:
            return roles.plan(list(source.canvass(panel, roles.describe, "describe").values()))

        extents = [_size(path) for path in files.paths]
        source = SpreadSource(labels, [[portion] for portion in portions], ask, extents=extents)
    source.notes = roles.notes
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
        groups = [batch.groups(plan) for batch in batches]
        seen = {level for group in groups for level in group.levels}
        called = in_order(seen, plan.group.levels, in_files=True)
        places = {level: at for at, level in enumerate(called)}
        sites = [np.array([*map(places.get, levels)], np.int32)[codes] for codes, levels in groups]
        labels = pd.Categorical.from_codes(
            np.concatenate(sites), pd.Index(list(called.values()), object)
        )
    block = join([batch.encode(plan, schema) for batch in batches])
    source = MemorySource(schema, block, notes, labels, request)
    source.site_name, source.formula = plan.group and plan.group.name, plan.formula
    return source


def _merge(headers: Sequence[Header]) -> tuple[dict[str, Column], Counter[str]]:
    """Return every column with its usual kind, and how many files have each."""
    names = [[str(column.name) for column in header.columns] for header in headers]
    spellings = Counter(name for some in names for name in some)
    usual = {fold_name(name): name for name, _ in reversed(spellings.most_common())}
    alike: dict[str, list[Column]] = defaultdict(list)
    for some, header in zip(names, headers, strict=True):
        folded = Counter(map(fold_name, some))
        for name, column in zip(some, header.columns, strict=True):
            # Names that differ only in case are one column, unless a file has both.
            alike[usual[fold_name(name)] if folded[fold_name(name)] == 1 else name].append(column)
    merged = {name: _usual(name, columns) for name, columns in alike.items()}
    return merged, Counter({name: len(columns) for name, columns in alike.items()})


def _usual(name: str, columns: list[Column]) -> Column:
    votes = [column.kind for column in columns]
    kind = max((kind for kind in _KINDS if kind in votes), key=votes.count, default=None)
    # The file that declares the most levels knows their order best.
    orders = sorted((c.levels for c in columns if c.kind == kind), key=len, reverse=True)
    return Column(name, kind or "empty", tuple({level: 0 for one in orders for level in one}))


def _size(path: Path) -> int:
    with suppress(OSError):
        return path.stat().st_size
    return 0
