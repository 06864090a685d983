"""Fixes a formula's knots and centres, and then has every shard present its terms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from quorumfit.contracts import Block, Floats, Ints, TooFewRows
from quorumfit.data.formula.expansion import Expansion
from quorumfit.data.formula.expressions import Node
from quorumfit.data.pieces import applied
from quorumfit.data.schema import Column, Schema, recode
from quorumfit.data.source import Source
from quorumfit.models.knots import Collect, Values
from quorumfit.rounds.quorum import Quorum

#: Shards that hold their own rows send so many values of a column in all: half a megabyte.
_MOST_VALUES, _FEWEST_A_SHARD = 2**16, 64


def expansion_of(schema: Schema) -> Expansion | None:
    """Return a model's formula, with all that its fit has fixed."""
    assert schema.expansion is None or isinstance(schema.expansion, Expansion)
    return schema.expansion


def own_numbers(schema: Schema) -> Ints:
    """Return where the user's numeric features lie among the numbers that the model sees."""
    expansion = expansion_of(schema)
    return expansion.positions if expansion else np.arange(len(schema.numbers))


def fitted_targets(schema: Schema, block: Block) -> Floats:
    """Return a block's targets as the model sees them."""
    return applied(attrgetter("targets"), schema, block)


def expand(
    schema: Schema,
    source: Source,
    quorum: Quorum,
    max_outliers: float,
    earlier: Schema | None,
) -> Schema:
    """Return the schema with its expansion. Given an `earlier` one, only add levels to that."""
    assert source.formula is not None
    known = earlier and expansion_of(earlier)
    if known:
        read = schema.categories
        schema = replace(
            schema, features=tuple(map(Column.joined, known.features, schema.features))
        )
        expansion = known.over(schema)
        pairs = zip(schema.categories, read, strict=True)
        tables = [recode(now, np.append(range(len(a.levels)), -1), a.levels) for now, a in pairs]
        convert: Callable[[Block], Block] = partial(_recoded, tables, expansion)
    else:
        expansion = Expansion(source.formula, schema.features, schema.targets)
        size = max(_MOST_VALUES // len(quorum.labels), _FEWEST_A_SHARD)
        size = sum(quorum.n_rows.values()) if source.in_memory else size
        convert = expansion = _settled(expansion, quorum, size, max_outliers)
    expansion.check()
    source.convert(quorum, convert, len(expansion.design.features))
    return replace(schema, expansion=expansion)


def _recoded(tables: list[Any], expansion: Expansion, block: Block) -> Block:
    codes = np.empty_like(block.codes)
    for at, table in enumerate(tables):
        codes[:, at] = table[block.codes[:, at]]
    return expansion(replace(block, codes=codes))


def _settled(expansion: Expansion, quorum: Quorum, size: int, max_outliers: float) -> Expansion:
    """Ask for the user's columns, and then for what the formula makes of their honest values."""
    honest: dict[Node, Values] = {}

    def collect(nodes: list[Node]) -> None:
        if nodes := [node for node in dict.fromkeys(nodes) if node not in honest]:
            ranges = {n: (v.values[0], v.values[-1]) for n, v in honest.items() if len(v.values)}
            question = Collect(_Arguments(expansion, nodes, ranges), len(nodes), size)
            found = question.agree(quorum.ask(question, "knots"), max_outliers)
            honest.update(zip(nodes, found, strict=True))

    while waiting := [node for node in expansion.bases if node.label not in expansion.states]:
        ready = [node for node in waiting if not any(map(waiting.__contains__, _inside(node)))]
        asking = [node for node in ready if node.value.needs_data]
        collect([n for node in asking for n in _inside(node) if _is_number(expansion, n)])
        collect([node.arguments[0] for node in asking])
        states = {node.label: _state(node, honest.get(node.arguments[0])) for node in ready}
        expansion = replace(expansion, states={**expansion.states, **states})
    return expansion


def _inside(node: Node) -> list[Node]:
    return list(node.arguments[0].walk())


def _is_number(expansion: Expansion, node: Node) -> bool:
    return node.kind == "column" and expansion.is_number(node.value)


def _state(node: Node, values: Values | None) -> tuple[float, ...]:
    """Raise `TooFewRows`, on which a stream waits for more, since more values may well mend it."""
    try:
        with np.errstate(all="ignore"):
            values = values if node.value.needs_data else Values.merged([])
            if values is None or (node.value.needs_data and not len(values.values)):
                raise ValueError("all its values are missing")
            return tuple(node.value.settle(*values).tolist())
    except ValueError as error:
        raise TooFewRows(f"The formula cannot have {node.label}: {error}.") from None


@dataclass(frozen=True)
class _Arguments:
    """Computes some expressions, for the rows that have weight and whose cells are in range."""

    expansion: Expansion
    nodes: list[Node]
    ranges: dict[Node, tuple[float, float]]

    def __call__(self, block: Block) -> list[Floats]:
        rows = block.rows if block.weights is None else block.rows[block.weights[block.rows] > 0]
        value, found = self.expansion.evaluator(block, rows), []
        for node in self.nodes:
            cells = value(node)
            for inner in self.ranges.keys() & set(node.walk()):
                low, high = self.ranges[inner]
                cells = np.where((low <= value(inner)) & (value(inner) <= high), cells, np.nan)
            found.append(cells)
        return found
