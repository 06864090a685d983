"""Turns blocks of the user's columns into blocks of a formula's terms."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from quorumfit.contracts import Block, Derivation, Floats, Ints, Layout
from quorumfit.data.formula.bases import Spline
from quorumfit.data.formula.binding import Formula
from quorumfit.data.formula.expressions import FormulaError, Node, Words, evaluate, expression
from quorumfit.data.formula.factors import FLAG, Category, codings
from quorumfit.data.formula.terms import MAX_FACTORS, sides
from quorumfit.data.names import find_name
from quorumfit.data.schema import MAX_LEVELS, Column, Schema, spell

#: So many rows of a few columns stay in the cache from one operation to the next.
_ROWS_AT_ONCE = 2**14


class _Part(NamedTuple):
    """Some columns of a term: a product of factors, each with whether it is coded in full."""

    term: tuple[Node, ...]
    factors: tuple[tuple[Node, bool], ...]

    @property
    def label(self) -> str:
        return ":".join(node.label for node in self.term)


@dataclass(frozen=True)
class Expansion:
    """A bound formula, the columns that it reads, and the states of its bases, by their labels.

    Among the numbers that it makes are all the user's own, since far cells are judged on those.
    The ones that are no term come last, and are not fitted.
    """

    formula: Formula
    features: tuple[Column, ...]
    targets: tuple[Column, ...]
    states: Mapping[str, tuple[float, ...]] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return {one.name: getattr(self, one.name) for one in fields(self)}

    def over(self, schema: Schema) -> "Expansion":
        """Return the same for columns that have more levels, or other counts of them."""
        return replace(self, features=schema.features, targets=schema.targets)

    @property
    def n_unnamed(self) -> int:
        return self.formula.n_unnamed

    @cached_property
    def bases(self) -> list[Node]:
        """Each comes after any that it uses."""
        nodes = (*self.formula.target_nodes, *self.formula.factors)
        return [*{n.label: n for one in nodes for n in one.walk() if n.kind == "basis"}.values()]

    def check(self) -> None:
        """Refuse terms and states that do not suit the columns, by expanding a row of gaps."""
        for node in self.bases:
            state = self._states.get(node.label, np.full(1, np.nan))
            if not (np.isfinite(state).all() and node.value.suits(state)):
                raise FormulaError(f"The knots or centres of {node.label} are damaged.")
        n_numbers = len(self._inputs.numbers)
        codes = np.full((1, len(self.features) - n_numbers), -1, np.int32)
        gaps = np.full((1, n_numbers), np.nan), codes, np.full((1, len(self.targets)), np.nan)
        self(Block(*gaps, None, np.arange(1)))

    @cached_property
    def design(self) -> Schema:
        """The columns that the model sees, in statsmodels' order. A level has its term's name."""
        columns: list[Column] = []
        for part in self._parts:
            if part in self._codes:
                columns.append(self._codes[part][0])
            else:
                columns += map(Column, self._column_names(part))
        unfitted = [self._inputs.numbers[at] for at in self._unfitted]
        return Schema((*columns, *unfitted), self._design_targets, named=True)

    @cached_property
    def owners(self) -> list[str]:
        """The term of each number that is fitted."""
        return [part.label for part in self._dense for _ in range(self._width(part))]

    @cached_property
    def positions(self) -> Ints:
        """Where the user's numbers lie among the design's."""
        places = {self._plain(part): start for part, start, _ in self._spans()}
        places.update({at: len(self.owners) + i for i, at in enumerate(self._unfitted)})
        return np.array([places[at] for at in range(len(self._inputs.numbers))], np.intp)

    def laid_out(self, layout: Layout) -> Layout:
        """Restate the layout of the user's columns."""
        return replace(
            layout,
            n_numbers=len(self.design.numbers),
            n_levels=tuple(len(column.levels) for column in self.design.categories),
            n_targets=len(self.design.targets),
            derivation=self._derivation(),
        )

    def _derivation(self) -> Derivation:
        """A term such as log(x) stands in for x wherever a distance is taken, if x is no term."""
        made, stand_ins, bent, splines = {}, dict[int, int](), set(), list[int]()
        for part, start, stop in self._spans():
            if self._plain(part) is not None:
                continue
            numbers = [node for node in part.term if node not in self._categories]
            made.update(dict.fromkeys(range(start, stop), own := self._positions_in(numbers)))
            bent.update(self._positions_in([n for n in numbers if len(_suffixes(n)) > 1]))
            if numbers and all(isinstance(node.value, Spline) for node in numbers):
                splines += range(start, stop)
            if len(part.term) == len(own) == stop - start == 1 and own[0] >= len(self.owners):
                stand_ins.setdefault(own[0], start)
        stand_ins = {at: term for at, term in stand_ins.items() if at not in bent}
        sources = {
            at: (*own, *({stand_ins[one] for one in own if one in stand_ins} - {at}))
            for at, own in made.items()
        }
        hidden = sorted(made.keys() - stand_ins.values())
        return Derivation(
            sources=tuple(sources.items()),
            hidden=tuple(hidden),
            bent=(*bent, *stand_ins),
            splines=tuple(splines),
            n_unfitted=len(self._unfitted),
            has_curves=bool(bent),
        )

    def _positions_in(self, nodes: list[Node]) -> list[int]:
        places = (self._number_at.get(name) for node in nodes for name in node.names)
        return sorted({int(self.positions[at]) for at in places if at is not None})

    def term_named(self, name: str) -> str:
        """Return a term's label, given any spelling of it. Return any other name as it is."""
        try:
            (term,) = sides(name).right
        except ValueError:
            return name
        labels = {frozenset(node.bare for node in p.term): p.label for p in self._parts[::-1]}
        return labels.get(frozenset(expression(text).bare for text in term), name)

    def __call__(self, block: Block) -> Block:
        """Expand all the rows of a block's arrays."""
        n_rows, has_targets = len(block.numbers), block.targets.shape[1] > 0
        width = len(self.owners) + len(self._unfitted)
        is_same = np.array_equal(self.positions, np.arange(width))
        numbers: Any = block.numbers if is_same else np.empty((width, n_rows)).T
        codes = np.empty((n_rows, len(self._codes)), np.int32)
        computes = has_targets and self.formula.computes_targets
        targets = np.empty((n_rows, 1)) if computes else block.targets
        for start in range(0, n_rows, _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            values = _Values(self, block, rows)
            if not is_same:
                self._fill(values, numbers[rows].T)
                numbers[rows, len(self.owners) :] = block.numbers[rows][:, self._unfitted]
            for at, (part, (_, table)) in enumerate(self._codes.items()):
                codes[rows, at] = table[values.codes(part.term[0])]
            if computes:
                targets[rows, 0] = values.numbers(self.formula.target_nodes[0].bare)
        return replace(block, numbers=numbers, codes=codes, targets=targets)

    def evaluator(self, block: Block, rows: Ints) -> Callable[[Node], Floats]:
        """Return what computes expressions for some rows of a block's arrays."""
        return _Values(self, block, rows).numbers

    def is_number(self, name: str) -> bool:
        """Say whether a name in the formula is that of a column of numbers."""
        return self._column(name).kind != "category"

    def _fill(self, values: "_Values", out: Floats) -> None:
        for part, start, stop in self._spans():
            columns: Any = None
            for node, is_full in part.factors:
                if node in self._categories:
                    own = self._categories[node].dummies(values.codes(node), is_full)
                else:
                    own = np.atleast_2d(values.numbers(node))
                with np.errstate(all="ignore"):  # The first factor's columns vary fastest.
                    own = own if columns is None else own[:, None] * columns
                columns = own.reshape(-1, out.shape[1])
            out[start:stop] = columns

    @cached_property
    def _inputs(self) -> Schema:
        return Schema(self.features, self.targets)

    @cached_property
    def _states(self) -> dict[str, Floats]:
        return {label: np.array(state, np.float64) for label, state in self.states.items()}

    @cached_property
    def _features(self) -> dict[str, Column]:
        """By the names that the formula gives them."""
        columns = {str(column.name): column for column in self.features}
        return {
            name: columns.get(name) or self.features[find_name(name, [*columns], "The model")]
            for node in self.formula.factors
            for name in node.names
        }

    @cached_property
    def _number_at(self) -> dict[str, int]:
        return self._places(self._inputs.numbers)

    @cached_property
    def _code_at(self) -> dict[str, int]:
        return self._places(self._inputs.categories)

    def _places(self, columns: list[Column]) -> dict[str, int]:
        places = {column.name: at for at, column in enumerate(columns)}
        return {name: places[c.name] for name, c in self._features.items() if c.name in places}

    def _column(self, name: str) -> Column:
        return self._features.get(name) or self.targets[self.formula.target_names.index(name)]

    @cached_property
    def _words(self) -> dict[str, Words]:
        words = {}
        for name in self._code_at:
            spellings = list(map(spell, self._features[name].levels))
            try:
                words[name] = Words(None, spellings, np.array(spellings, np.float64))
            except ValueError:
                words[name] = Words(None, spellings, None)
        return words

    @cached_property
    def _categories(self) -> dict[Node, Category]:
        found = {}
        for node in self.formula.factors:
            column = self._features[node.bare.value] if node.bare.kind == "column" else None
            if node.bare.kind == "test" or (column and column.name in self.formula.flags):
                found[node] = Category.of(node, column if column and column.levels else FLAG)
            elif column and column.levels:
                if node.kind == "category" or column.name not in self.formula.numerals:
                    found[node] = Category.of(node, column)
            elif node.kind == "category":
                raise FormulaError(
                    f"The formula cannot have {node.label}: C takes a column of levels, or a "
                    "comparison. Make such a column first."
                )
        return found

    @cached_property
    def _parts(self) -> list[_Part]:
        """Terms that have the same numbers go together, and within those the shorter go first."""
        groups: dict[frozenset[Node], list[tuple[Node, ...]]] = {frozenset(): []}
        for texts in self.formula.terms:
            if not 0 < len(term := tuple(map(expression, texts))) <= MAX_FACTORS:
                raise FormulaError(f"A term has from 1 to {MAX_FACTORS} factors.")
            groups.setdefault(frozenset(term).difference(self._categories), []).append(term)
        parts, n_columns = [], 0
        for numbers, terms in groups.items():
            spanned = {frozenset[Any]()} if self.formula.has_intercept and not numbers else set()
            for term in sorted(terms, key=len):
                for full in codings([node for node in term if node not in numbers], spanned):
                    own = [(n, full.get(n, False)) for n in term if n in numbers or n in full]
                    parts.append(part := _Part(term, tuple(own)))
                    n_columns += 0 if self._is_main_effect(part) else self._width(part)
                if max(n_columns, len(parts)) > MAX_LEVELS:
                    raise FormulaError(
                        f"With {parts[-1].label}, the formula has over {MAX_LEVELS:,} columns, "
                        "beside its categories' main effects. Cross fewer, or merge rare levels."
                    )
        return parts

    def _is_main_effect(self, part: _Part) -> bool:
        return len(part.term) == 1 and part.term[0] in self._categories

    @cached_property
    def _codes(self) -> dict[_Part, tuple[Column, Ints]]:
        """A category's main effect stays codes, so that many levels cost little."""
        return {
            part: self._categories[part.term[0]].as_codes(part.factors[0][1])
            for part in filter(self._is_main_effect, self._parts)
        }

    @cached_property
    def _dense(self) -> list[_Part]:
        return [part for part in self._parts if part not in self._codes]

    def _width(self, part: _Part) -> int:
        return math.prod(
            self._categories[node].n_columns(is_full)
            if node in self._categories
            else len(_suffixes(node))
            for node, is_full in part.factors
        )

    def _spans(self) -> Iterator[tuple[_Part, int, int]]:
        start = 0
        for part in self._dense:
            yield part, start, (start := start + self._width(part))

    def _column_names(self, part: _Part) -> list[str]:
        names = [
            self._categories[node].names(is_full)
            if node in self._categories
            else [node.label + suffix for suffix in _suffixes(node)]
            for node, is_full in part.factors
        ]
        return [":".join(one[::-1]) for one in product(*names[::-1])]

    def _plain(self, part: _Part) -> int | None:
        """Return which of the user's numbers a part is, if it is just that."""
        is_column = len(part.term) == 1 and part.term[0].kind == "column"
        return self._number_at.get(part.term[0].value) if is_column else None

    @cached_property
    def _unfitted(self) -> list[int]:
        return sorted(set(range(len(self._inputs.numbers))) - set(map(self._plain, self._dense)))

    @cached_property
    def _design_targets(self) -> tuple[Column, ...]:
        formula = self.formula
        if formula.targets and len(self.targets) != len(formula.target_names):
            raise FormulaError(f"y must be the formula's columns {formula.target_names}.")
        if not formula.computes_targets:
            return self.targets
        (node,) = formula.target_nodes
        if formula.has_classes and node.bare.kind == "test":
            return (replace(FLAG, name=node.label),)
        if formula.has_classes or len(_suffixes(node)) > 1:
            wanted = "a column or a comparison" if formula.has_classes else "one number a row"
            raise FormulaError(f"The target cannot be {node.label}. It must be {wanted}.")
        return (Column(node.label),)


def _suffixes(node: Node) -> tuple[str, ...]:
    return node.value.suffixes if node.kind == "basis" else ("",)


class _Values(dict[str, Any]):
    """Some rows' columns by the formula's names, and each factor that is computed from them."""

    def __init__(self, expansion: Expansion, block: Block, rows: slice | Ints) -> None:
        self._of, self._block, self._rows = expansion, block, rows
        self._computed: dict[Node, Floats] = {}

    def __missing__(self, name: str) -> Any:
        of, block = self._of, self._block
        if name in of._code_at:
            return of._words[name]._replace(codes=block.codes[self._rows, of._code_at[name]])
        if name in of._number_at:
            cells = block.numbers[self._rows, of._number_at[name]].astype(np.float64)
        else:
            cells = block.targets[self._rows, of.formula.target_names.index(name)].copy()
        cells[np.isinf(cells)] = np.nan  # Or exp(-x) would make a number of it.
        return self.setdefault(name, cells)

    def numbers(self, node: Node) -> Floats:
        if node not in self._computed:
            with np.errstate(all="ignore"):
                self._computed[node] = evaluate(node, self, self._of._states)
        return self._computed[node]

    def codes(self, node: Node) -> Ints:
        """Return a category's codes, in the order of its column's levels."""
        if node.bare.kind == "column" and node.bare.value in self._of._code_at:
            return self[node.bare.value].codes
        values = self.numbers(node.bare)
        return np.where(np.isnan(values), -1, values != 0)
