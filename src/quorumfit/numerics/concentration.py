"""The inner loop of a shard's high-breakdown regression."""

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Floats
from quorumfit.numerics.cholesky import factor, solve
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.products import add_gram, add_transposed, multiply
from quorumfit.numerics.scales import biweight_radius, select


@kernel()
def concentrate(
    z: Floats,
    codes: NDArray[np.int32],
    starts: NDArray[np.intp],
    y: Floats,
    order: NDArray[np.intp],
    ridge: Floats,
    floor: Floats,
    n_kept: int,
    lost: float,
    radius: float,
    n_steps: int,
    tolerance: float,
    weights: Floats,
    thetas: Floats,
    residuals: Floats,
    radii: Floats,
    gram: Floats,
) -> None:
    """From each row of `weights`, alternate least squares and biweight reweighting.

    With `lost` > 0 these are an S-estimator's steps, whose radius is at least `radius` and
    shrinks until it changes by less than `tolerance`. Otherwise the radius stays as given.
    `thetas` and their `residuals` are updated with `weights`; `gram` is that of the last step.
    """
    n_rows, n_terms = len(y), len(ridge)
    root, pull, step = np.empty((len(order), len(order))), np.empty(n_terms), np.empty(n_terms)
    work, ones = np.empty(n_rows), np.empty(n_rows)
    for i in range(n_rows):
        ones[i] = 1.0
    for start in range(len(weights)):
        weight, theta, residual = weights[start], thetas[start], residuals[start]
        current = np.inf
        for _ in range(n_steps):
            # Solving for the change, not the estimate, mends the rounding of the step before.
            for i in range(n_rows):
                work[i] = weight[i] * residual[i]
            for a in range(n_terms):
                pull[a] = -ridge[a] * theta[a]
                for b in range(a + 1):
                    gram[a, b] = 0.0
            add_transposed(z, codes, starts, work, pull)
            add_gram(z, codes, starts, weight, 1.0, gram)
            factor(gram, ridge, floor, order, root)
            solve(root, order, pull, step)
            for a in range(n_terms):
                theta[a] += step[a]
            multiply(z, codes, starts, theta, work)
            for i in range(n_rows):
                residual[i] = y[i] - work[i]
                work[i] = abs(residual[i])
            previous, current = current, radius
            if lost > 0:
                edge = select(work, n_kept - 1)
                if edge > radius:
                    current = max(biweight_radius(work, ones, lost, 2 * edge), radius)
            for i in range(n_rows):
                weight[i] = (1 - min(abs(residual[i]) / current, 1.0) ** 2) ** 2
            if abs(current - previous) < tolerance * current:
                break
        radii[start] = current
