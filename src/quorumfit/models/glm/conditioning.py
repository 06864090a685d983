"""A better basis for numbers that are nearly collinear, such as the powers of a year.

A Gram matrix squares the condition number, so it cannot tell such columns from true aliases. The
triangular factor of a QR decomposition can, and the shards' factors stack (Demmel et al., 2012).
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import qr, solve_triangular

from quorumfit.contracts import Flags, Floats, Shard
from quorumfit.models.design import Design
from quorumfit.models.glm.problem import Problem
from quorumfit.models.robust.leverage import Limits
from quorumfit.models.screens import require_finite

#: If the earlier columns leave less than this share of a column's square, the normal equations
#: have under seven digits left.
_ILL_CONDITIONED = 1e-9
#: A column is an alias when the earlier ones leave less than this share of its length.
_ALIAS = 1e-13


def doubtful_numbers(design: Design, information: Floats) -> Flags:
    """Flag the numbers that vary, and are nearly combinations of earlier ones."""
    order = design.natural[design.natural < design.width]
    gram = np.ascontiguousarray(information[: design.width, : design.width])
    root = design.factor(gram, order).root
    squares, doubtful = gram.diagonal()[order], np.zeros(design.width, dtype=bool)
    is_resolved = _ILL_CONDITIONED * squares > gram[0, 0] * (design.rounding[order] + 1e-40)
    doubtful[order] = (root.diagonal() ** 2 < _ILL_CONDITIONED * squares) & is_resolved
    return doubtful


@dataclass(frozen=True)
class Decompose:
    """Asks each shard for the triangular factor of its near rows' numbers."""

    problem: Problem
    limits: Limits
    on_sample: bool

    def __call__(self, shard: Shard) -> Floats:
        design = self.problem.design
        root = np.zeros((design.width, design.width))
        for chunk in self.problem.chunks(shard, self.on_sample):
            roots = np.sqrt(chunk.weights)
            roots[self.limits.far_rows(design, chunk).rows] = 0
            root = _triangular(np.concatenate([root, chunk.z * roots[:, None]]))
        return root

    def screen(self, answer: Floats, n_rows: int | None) -> None:
        require_finite(answer, (self.problem.design.width,) * 2, "triangular factor")

    def basis(self, roots: list[Floats], doubtful: Flags) -> Floats | None:
        """Return a basis in which the numbers are orthogonal; None if the doubtful are aliases."""
        design, root = self.problem.design, _triangular(np.concatenate(roots))
        n_rows, columns = root[0, 0] ** 2, design.natural[design.natural < design.width]
        errors = np.sqrt(n_rows * design.rounding[: design.width])
        errors += max(_ALIAS, self.problem.sampler.layout.precision) * np.linalg.norm(root, axis=0)
        while len(columns):
            own = _triangular(root[:, columns])
            unit = own / np.where(own.diagonal() == 0, 1, own.diagonal())[:, None]
            mix = solve_triangular(unit, np.eye(len(own)), unit_diagonal=True, check_finite=False)
            with np.errstate(over="ignore", invalid="ignore"):
                is_alias = ~(np.abs(own.diagonal()) > errors[columns] @ np.abs(mix))
            if not is_alias.any():
                break
            columns = np.delete(columns, is_alias.argmax())
        if not doubtful[columns].any():
            return None
        basis = np.eye(design.width)
        basis[np.ix_(columns, columns)] = mix * np.sqrt(n_rows) / np.abs(own.diagonal())
        return basis


def _triangular(rows: Floats) -> Floats:
    return qr(rows, mode="r", check_finite=False)[0][: rows.shape[1]]
