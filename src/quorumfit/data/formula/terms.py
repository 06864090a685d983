"""A formula's text as a list of terms.

Formulaic expands the operators, such as `a * b`. It is shown only stand-ins for the factors, since
it would evaluate them.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from quorumfit.data.formula.expressions import FormulaError, Node, column, expression

MAX_FACTORS = 8  # in one term
#: Formulaic forms every product before it drops those that repeat, at 100,000 a second.
_MOST_PRODUCTS, _MOST_TOKENS = 100_000, 5_000

Term = tuple[str, ...]  # the texts of its factors


class Sides(NamedTuple):
    """What a formula says."""

    left: tuple[Term, ...]
    right: tuple[Term, ...]
    has_intercept: bool
    names: list[str]  # of all the columns that it mentions, if only to take them away
    has_dot: bool


@lru_cache(maxsize=64)
def sides(
    text: str, others: tuple[str, ...] = (".",), spellings: tuple[tuple[str, str], ...] = ()
) -> Sides:
    """Read a formula in which a dot stands for the columns `others`, correcting some names."""
    from formulaic.errors import FormulaicError
    from formulaic.parser import DefaultFormulaParser

    stand_ins = _StandIns(others, dict(spellings))
    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.TWOSIDED)
    try:
        tree = parser.get_ast(stand_ins.rewritten(text))
        _refuse_many_products(tree)
        parts = parser.get_terms_from_ast(tree, context={})
    except (FormulaicError, StopIteration, TypeError, AttributeError) as error:
        why = stand_ins.restored(str(error).partition("\n")[0]) or "An operator lacks a term."
        raise FormulaError(f"The formula {text[:200]!r} cannot be read. {why}") from None
    left, right = (parts.lhs, parts.rhs) if hasattr(parts, "lhs") else ([], parts.root)
    has_intercept = any(str(term) == "1" for term in right)
    terms = stand_ins.terms(left), stand_ins.terms([one for one in right if str(one) != "1"])
    return Sides(*terms, has_intercept, stand_ins.names, stand_ins.has_dot)


class _StandIns:
    """Names the factors _0, _1 and so on."""

    def __init__(self, others: Sequence[str], spellings: dict[str, str]) -> None:
        self._others, self._spellings = others, spellings
        self._by_node: dict[Node, str] = {}
        self._texts: dict[str, str] = {}
        self.names: list[str] = []
        self.has_dot = False

    def rewritten(self, text: str) -> str:
        from formulaic.parser.algos.tokenize import tokenize

        tokens = list(tokenize(text))
        if len(tokens) > _MOST_TOKENS:
            raise FormulaError("The formula is too long. Write a dot for all the other columns.")
        return " ".join(
            self._word(token.token, token.kind and token.kind.value) for token in tokens
        )

    def _word(self, word: str, kind: str | None) -> str:
        if word == ".":
            self.has_dot = True
            return f"({' + '.join(self._named(column(name)) for name in self._others)})"
        if kind in ("name", "python"):
            text = column(self._spellings.get(word, word)) if kind == "name" else word
            self.names += expression(text).names
            return self._named(text)
        if "|" in word:
            raise FormulaError(
                "The formula cannot have '|'. For an intercept a site, pass site_effects=True."
            )
        if kind == "value" and not re.fullmatch("[0-9]", word):
            raise FormulaError(f"The formula cannot have {word} outside a function such as I().")
        return "%in%" if word == "in" else word

    def _named(self, text: str) -> str:
        name = self._by_node.setdefault(expression(text), f"_{len(self._by_node)}")
        self._texts.setdefault(name, text)
        return name

    def restored(self, message: str) -> str:
        return re.sub(r"\b_\d+", lambda m: expression(self._texts[m[0]]).label, message)

    def terms(self, terms: Any) -> tuple[Term, ...]:
        found = [[factor.expr for factor in term.factors] for term in terms]
        for names in found:
            if len(names) > MAX_FACTORS or not self._texts.keys() >= set(names):
                raise FormulaError(
                    f"The formula cannot have {self.restored(':'.join(names))}: a term has up to "
                    f"{MAX_FACTORS} factors, and a number belongs inside a function such as I()."
                )
        return tuple(tuple(self._texts[name] for name in names) for names in found)


def _refuse_many_products(tree: Any) -> None:
    nodes, sizes = [tree], dict[int, int]()
    for node in nodes:
        nodes += getattr(node, "args", ())
    for node in reversed(nodes):
        own = [sizes[id(one)] for one in getattr(node, "args", ())] or [1]
        symbol = node.operator.symbol if len(own) == 2 else "+"
        if symbol in ("**", "^"):
            if not re.fullmatch("[1-9]", power := str(node.args[1])):
                raise FormulaError("In a formula, the power of a sum of terms is one digit.")
            size = own[0] ** int(power)
        else:
            size = own[0] * own[-1] * (symbol in ("*", ":")) + sum(own) * (symbol != ":")
        if size > _MOST_PRODUCTS:
            raise FormulaError("The formula has far too many terms. Cross fewer columns.")
        sizes[id(node)] = size
