"""A formula, and the columns of a table that it asks for."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quorumfit.data.formula.expressions import FormulaError, Node, expression
from quorumfit.data.formula.terms import Term, sides
from quorumfit.data.names import find_name, fold_name
from quorumfit.data.schema import ANY_OTHER, Column


@dataclass(frozen=True)
class Formula:
    """The terms, as texts. Until it is bound to a table's columns, a dot counts as one."""

    text: str
    targets: tuple[str, ...]  # none if y is to be given
    terms: tuple[Term, ...]
    has_intercept: bool
    has_classes: bool
    is_bound: bool = False
    flags: tuple[str, ...] = ()  # the columns of true and false, which are read as numbers
    numerals: tuple[str, ...] = ()  # the columns of numbers that are read as levels, for C()
    n_unnamed: int = 0  # the width of the array whose columns were called x0, x1 and so on

    @classmethod
    def read(cls, text: str, has_classes: bool, has_intercept: bool = True) -> "Formula":
        """Check a formula as far as that needs no table."""
        left, right, keeps_intercept, *_ = sides(text)
        if "~" not in text:
            raise FormulaError(f"The formula {text!r} lacks a ~, as in 'y ~ a + b'.")
        targets = tuple(term[0] for term in left)
        formula = cls(text, targets, right, has_intercept and keeps_intercept, has_classes)
        are_tags = has_classes and not formula.computes_targets
        if sum(map(len, left)) > max(len(left) * are_tags, 1) or "." in formula.target_names:
            raise FormulaError(
                "A formula's left side is one target, or for a classifier some columns of tags. "
                "Put arithmetic inside I(), as in I(a + b)."
            )
        return formula

    @property
    def target_nodes(self) -> list[Node]:
        return [expression(text) for text in self.targets]

    @property
    def factors(self) -> list[Node]:
        return [expression(text) for text in dict.fromkeys(f for term in self.terms for f in term)]

    @property
    def target_names(self) -> list[str]:
        """The columns that the left side uses."""
        return _names_in(self.target_nodes)

    @property
    def computes_targets(self) -> bool:
        return any(node.bare.kind != "column" for node in self.target_nodes)

    @property
    def mentioned(self) -> list[str] | None:
        """The only columns that can matter, unless there is a dot."""
        if self.is_bound:
            return _names_in(self.factors)
        read = sides(self.text)
        return None if read.has_dot else read.names

    def bound(
        self,
        names: Sequence[str],
        free: Sequence[str],
        describe: Callable[[str], Column],
        where: str = "X",
    ) -> tuple["Formula", list[Column]]:
        """Return it with the features to read, among the columns `names`. A dot means the `free`.

        A column of numbers or text that is to be read as levels has `ANY_OTHER` for its only one.
        """
        present, folded = set(names), set(map(fold_name, names))
        # Where y is given as values, the table need not have the target.
        known = present | {name for name in self.target_names if fold_name(name) not in folded}

        def spelt(name: str) -> str:
            return name if name in known else names[find_name(name, names, where)]

        formula = self
        if not self.is_bound:
            left, read = {spelt(name) for name in self.target_names}, sides(self.text)
            others = tuple(name for name in free if name not in left) if read.has_dot else (".",)
            if not others:
                raise FormulaError(f"{where} has no column for the formula's dot to stand for.")
            spellings = tuple((name, spelt(name)) for name in read.names if name not in known)
            if spellings or read.has_dot:
                formula = replace(self, terms=sides(self.text, others, spellings).right)
        if not formula.terms:
            raise FormulaError(f"The formula {self.text!r} has no feature. Add one after the ~.")
        used = map(spelt, _names_in(formula.factors))
        columns = {
            name: describe(name if name in present else names[find_name(name, names, where)])
            for name in used
        }
        coded = {
            spelt(node.bare.value)
            for node in formula.factors
            if node.kind == "category" and node.bare.kind == "column"
        }
        if not self.is_bound:
            flags = tuple(name for name, one in columns.items() if one.kind == "flag")
            numerals = tuple(n for n in columns if n in coded and columns[n].kind == "number")
            formula = replace(formula, is_bound=True, flags=flags, numerals=numerals)
        return formula, [_as_levels(c) if name in coded else c for name, c in columns.items()]


def _names_in(nodes: Iterable[Node]) -> list[str]:
    return list(dict.fromkeys(name for node in nodes for name in node.names))


def _as_levels(column: Column) -> Column:
    levels: Any = (ANY_OTHER,)
    if column.kind in ("number", "text"):
        return replace(column, levels=levels)
    return replace(column, kind="category") if column.kind == "date" else column
