"""One factor of a formula, such as `log(x + 1)`, as a tree of operations from a fixed list.

Python's parser reads the text, and nothing evaluates it: the tree is all that is ever computed.
"""

import ast
import re
from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np

from quorumfit.contracts import Floats
from quorumfit.data.formula.bases import BASES

_MOST_CHARACTERS, _DEEPEST = 2_000, 50
_QUOTED_OR_CARET = re.compile(r""""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|`(?P<name>[^`]*)`|\^""")
_BACKTICKS = "_in_backticks"


def _where(test: Floats, yes: Floats, no: Floats) -> Floats:
    return np.where(test != 0, yes, no) + 0 * test


#: By name, each with its number of arguments.
FUNCTIONS: dict[str, tuple[Callable[..., Any], int]] = {
    "I": (np.positive, 1),
    **{
        name: (getattr(np, name), getattr(np, name).nin)
        for name in (
            *("log", "log2", "log10", "log1p", "exp", "expm1", "sqrt", "square", "power", "abs"),
            *("sign", "floor", "ceil", "sin", "cos", "tan", "tanh", "arcsinh"),
            *("minimum", "maximum"),
        )
    },
    "clip": (np.clip, 3),
    "where": (_where, 3),
}
_ARITHMETIC: dict[type, Any] = {
    **{ast.Add: np.add, ast.Sub: np.subtract, ast.Mult: np.multiply, ast.Div: np.divide},
    **{ast.Pow: np.power, ast.Mod: np.mod, ast.FloorDiv: np.floor_divide},
    **{ast.UAdd: np.positive, ast.USub: np.negative},
}
_TESTS: dict[type, Any] = {
    **{ast.Lt: np.less, ast.LtE: np.less_equal, ast.Gt: np.greater, ast.GtE: np.greater_equal},
    **{ast.Eq: np.equal, ast.NotEq: np.not_equal},
    **{ast.BitAnd: np.logical_and, ast.BitOr: np.logical_or, ast.Invert: np.logical_not},
}
_INSTEAD = {
    "offset": "For a log link, pass the column itself as exposure=",
    "factor": "Write C(...)",
    "as.factor": "Write C(...)",
    **dict.fromkeys(("ns", "cr", "cc", "te", "s"), "For a spline, write bs(x, df=5)"),
}


class FormulaError(ValueError):
    """A formula that cannot be read, or that does not suit the columns."""


class Contrast(NamedTuple):
    """The options of `C`."""

    reference: Any = None
    levels: tuple[Any, ...] = ()


@dataclass(frozen=True)
class Node:
    """An operation on its `arguments`. Two that differ only in their spelling are equal."""

    kind: str  # "column", "constant", "function", "test", "basis" or "category"
    value: Any  # the name, the constant, the function, the `Basis` or the `Contrast`
    arguments: tuple["Node", ...] = ()
    label: str = field(default="", compare=False)  # as statsmodels would spell it

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.kind, self.value, self.arguments))

    def __reduce__(self) -> tuple[Any, ...]:
        """A hash holds in one process only."""
        return Node, (self.kind, self.value, self.arguments, self.label)

    def walk(self) -> Iterator["Node"]:
        """Yield every node, each after its arguments."""
        for argument in self.arguments:
            yield from argument.walk()
        yield self

    @property
    def names(self) -> list[str]:
        return [node.value for node in self.walk() if node.kind == "column"]

    @property
    def bare(self) -> "Node":
        """The same without any `C` or `I` around it."""
        is_wrapped = self.kind == "category" or self.value is np.positive
        return self.arguments[0].bare if is_wrapped else self


class Words(NamedTuple):
    """A category column: its codes, and each level as text and as a number, if it is one."""

    codes: Any
    spellings: list[str]
    numbers: Floats | None


def column(name: str) -> str:
    """Return the text of a factor that is just this column."""
    return f"Q({name!r})" if "`" in name else f"`{name}`"


@lru_cache(maxsize=2**13)
def expression(text: str) -> Node:
    """Read a factor, and refuse by name whatever is not on the lists."""
    if len(text) > _MOST_CHARACTERS:
        raise _refusal(text[:30] + "...", f"a term has at most {_MOST_CHARACTERS:,} characters")
    if re.fullmatch("`[^`]*`", text):
        return Node("column", text[1:-1], label=text[1:-1])
    source = _QUOTED_OR_CARET.sub(_as_python, text).strip()
    try:
        tree = ast.parse(source, mode="eval").body
        if _depth(tree) > _DEEPEST:
            raise RecursionError
    except (RecursionError, MemoryError):
        raise _refusal(text[:30] + "...", "it is nested too deeply") from None
    except (SyntaxError, ValueError):
        raise _refusal(text, "it cannot be read. Put an odd column name in backticks") from None
    node = _Reader(source).factor(tree)
    if not node.names:
        raise _refusal(node.label, "it uses no column")
    return node


def _as_python(match: re.Match[str]) -> str:
    if match["name"] is not None:
        return f"{_BACKTICKS}({match['name']!r})"
    return "**" if match[0] == "^" else match[0]


def _depth(tree: ast.AST) -> int:
    return 1 + max(map(_depth, ast.iter_child_nodes(tree)), default=0)


def _refusal(text: str, why: str) -> FormulaError:
    return FormulaError(f"The formula cannot have {text}: {why}.")


class _Reader(ast.NodeTransformer):
    """Turns Python's tree into a `Node`. As a transformer, it restores the user's spellings."""

    def __init__(self, source: str) -> None:
        self._source = source

    def visit_Constant(self, tree: ast.Constant) -> ast.AST:
        return ast.Name(ast.get_source_segment(self._source, tree) or "")

    def visit_Call(self, tree: ast.Call) -> ast.AST:
        name = _quoted_name(tree, [_BACKTICKS])
        return self.generic_visit(tree) if name is None else ast.Name(f"`{name}`")

    def _label(self, tree: ast.AST) -> str:
        return ast.unparse(self.visit(deepcopy(tree)))

    def factor(self, tree: ast.expr) -> Node:
        if isinstance(tree, ast.Call) and _function_name(tree) == "C" and tree.args:
            argument = self._operand(tree.args[0])
            return Node("category", self._contrast(tree), (argument,), self._label(tree))
        return self._node(tree)

    def _operand(self, tree: ast.expr, may_be_text: bool = False) -> Node:
        node = self._node(tree)
        if node.kind == "basis" and len(node.value.suffixes) > 1:
            raise _refusal(f"{node.label} inside an expression", "it has several columns")
        if node.kind == "constant" and isinstance(node.value, str) and not may_be_text:
            raise _refusal(node.label, "text can only be compared with a column, by == or !=")
        return node

    def _node(self, tree: Any) -> Node:
        label = self._label(tree)
        name = tree.id if isinstance(tree, ast.Name) else _quoted_name(tree, ["Q", _BACKTICKS])
        if name is not None:
            return Node("column", name, label=label)
        if isinstance(tree, ast.Call):
            return self._call(tree, label)
        if isinstance(tree, ast.Constant) and isinstance(tree.value, str):
            return Node("constant", tree.value, label=label)
        if isinstance(tree, ast.Constant) and isinstance(tree.value, int | float):
            return _constant(tree.value, label)
        if label in ("np.pi", "numpy.pi"):
            return _constant(np.pi, label)
        operator, operands = _operation(tree)
        if operator in _TESTS:
            arguments = (self._operand(one, operator in (ast.Eq, ast.NotEq)) for one in operands)
            return Node("test", _TESTS[operator], tuple(arguments), label)
        if operator in _ARITHMETIC:
            return self._applied(_ARITHMETIC[operator], operands, label)
        hint = ". If it is a column, put it in backticks" * isinstance(tree, ast.Attribute)
        raise _refusal(
            label, f"only columns, numbers, arithmetic and comparisons are allowed{hint}"
        )

    def _applied(self, function: Any, operands: list[ast.expr], label: str) -> Node:
        arguments = tuple(map(self._operand, operands))
        if any(one.kind != "constant" for one in arguments):
            return Node("function", function, arguments, label)
        with np.errstate(all="ignore"):
            return _constant(function(*(one.value for one in arguments)), label)

    def _call(self, tree: ast.Call, label: str) -> Node:
        name = _function_name(tree)
        if name in FUNCTIONS:
            function, n_arguments = FUNCTIONS[name]
            if len(tree.args) != n_arguments or tree.keywords:
                raise _refusal(label, f"{name} takes {n_arguments} argument(s), without names")
            return self._applied(function, tree.args, label)
        if name in ("Q", _BACKTICKS):
            raise _refusal(label, "Q takes the name of a column, in quotes")
        if name == "C" or (name in BASES and not tree.args):
            raise _refusal(label, f"{name} takes a column" + ", and stands alone" * (name == "C"))
        if name not in BASES:
            allowed = f"The functions are {', '.join(['C', 'Q', *BASES, *FUNCTIONS])}"
            raise _refusal(label, f"{name!r} is not allowed. {_INSTEAD.get(name, allowed)}")
        argument, options = self._operand(tree.args[0]), self._options(tree.args[1:], tree.keywords)
        if not argument.names:
            raise _refusal(label, f"{name} takes a column")
        try:
            return Node("basis", BASES[name](*options[0], **options[1]), (argument,), label)
        except (TypeError, ValueError, OverflowError) as error:
            raise _refusal(label, str(error).rpartition("__init__() ")[2]) from None

    def _contrast(self, tree: ast.Call) -> Contrast:
        given = [*tree.args[1:], *(one.value for one in tree.keywords if one.arg != "levels")]
        levels = self._options([], [one for one in tree.keywords if one.arg == "levels"])[1]
        references = []
        for one in given:
            call = one if isinstance(one, ast.Call) else ast.Call(one, [], [])
            if _function_name(call) not in ("Treatment", "contr.treatment"):
                raise _refusal(self._label(one), "C takes only Treatment(reference) and levels=")
            by_position, by_name = self._options(call.args, call.keywords)
            references += [*by_position, *by_name.values()]
        if len(references) > 1 or not isinstance(levels.get("levels", ()), tuple):
            raise _refusal(self._label(tree), "C takes one reference, and a list of levels")
        return Contrast(*references, **levels)

    def _options(self, trees: list[ast.expr], named: list[ast.keyword]) -> tuple[list[Any], Any]:
        return [*map(self._option, trees)], {str(k.arg): self._option(k.value) for k in named}

    def _option(self, tree: ast.expr, is_item: bool = False) -> Any:
        if isinstance(tree, ast.List | ast.Tuple) and not is_item:
            return tuple(self._option(item, is_item=True) for item in tree.elts)
        if isinstance(tree, ast.Constant) and isinstance(tree.value, str | int | None):
            return tree.value
        if (node := self._node(tree)).kind != "constant":
            raise _refusal(f"{node.label} as an option", "write out its value")
        return node.value


def _constant(value: Any, label: str) -> Node:
    if not abs(value) < 1e300:
        raise _refusal(label, "it is no finite number")
    return Node("constant", float(value), label=label)


def _function_name(tree: ast.Call) -> str:
    return re.sub(r"^(np|numpy)\.", "", ast.unparse(tree.func))


def _quoted_name(tree: Any, functions: list[str]) -> str | None:
    match tree:
        case ast.Call(ast.Name(function), [ast.Constant(str(name))], []) if function in functions:
            return name
    return None


def _operation(tree: ast.expr) -> tuple[type | None, list[ast.expr]]:
    match tree:
        case ast.BinOp(left, operator, right):
            return type(operator), [left, right]
        case ast.UnaryOp(sign, operand):
            return type(sign), [operand]
        case ast.Compare(left, [test], [right]):
            return type(test), [left, right]
    return None, []


def evaluate(node: Node, columns: Mapping[str, Any], states: Mapping[str, Floats]) -> Any:
    """Return one float a row, or a row of them for each column of a basis. NaN is missing."""
    if node.kind == "constant":
        return node.value
    if node.kind == "column":
        return _as_numbers(node.value, columns[node.value])
    if any(isinstance(one.value, str) and one.kind == "constant" for one in node.arguments):
        return _compared_with_text(node, columns)
    values = [evaluate(argument, columns, states) for argument in node.arguments]
    if node.kind == "basis":
        rows = node.value(values[0], states[node.label])
        return rows[0] if len(rows) == 1 else rows
    result = node.value(*values)
    # A test of a missing cell is missing too.
    for value in values if node.kind == "test" else ():
        result = result + 0 * value
    return result


def _as_numbers(name: str, cells: Any) -> Floats:
    if not isinstance(cells, Words):
        return cells
    if cells.numbers is None:
        raise FormulaError(
            f"The formula computes with column {name!r}, which holds words such as "
            f"{cells.spellings[0]!r}. Use it as it stands, or in C()."
        )
    return np.append(cells.numbers, [np.nan, np.nan])[cells.codes]


def _compared_with_text(node: Node, columns: Mapping[str, Any]) -> Floats:
    other, text = sorted(node.arguments, key=lambda one: one.kind == "constant")
    cells = columns[other.value] if other.kind == "column" else None
    if not isinstance(cells, Words):
        raise _refusal(node.label, "text can only be compared with a column of words")
    results = node.value([level == text.value for level in [*cells.spellings, None]], True)
    return np.append(results, np.nan)[cells.codes]
