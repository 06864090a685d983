"""Each cell's residual, given the cells of its row that are not themselves suspect."""

import numpy as np

from quorumfit.contracts import Flags, Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.incomplete import fill_row
from quorumfit.numerics.standardize import FAST_MATH


@kernel(fastmath=FAST_MATH)
def cell_residuals(
    z: Floats,
    unusable: Flags,
    mean: Floats,
    precision: Floats,
    trims: Floats,
    reach: Floats,
    aside: Flags,
    residuals: Floats,
) -> None:
    """Find the cells to set `aside`, and measure every cell from its prediction by the others.

    Neighbouring errors would vouch for each other, so a row begins without its cells that lie past
    their `reach` from the mean. Then the cell whose residual is farthest past its trim goes, or if
    there is none, those that now fit come back, each only once. Residuals are in deviations of
    their prediction.
    """
    size = len(mean)
    gaps, block = np.empty(size, np.intp), np.empty((size + 1, size))
    row, zeros, may_return = np.empty(size), np.zeros(size), np.empty(size, np.bool_)
    slopes, curvatures, diagonal = np.empty(size), np.empty(size), np.empty(size)
    for j in range(size):
        diagonal[j] = precision[j, j]
    for i in range(len(z)):
        for j in range(size):
            aside[i, j] = unusable[i, j] | (abs(z[i, j] - mean[j]) > reach[j])
            may_return[j] = not unusable[i, j]
        n_changes = 1
        while n_changes:
            n_gaps = n_changes = 0
            for j in range(size):
                row[j], slopes[j], curvatures[j] = z[i, j] - mean[j], 0.0, diagonal[j]
                n_gaps += aside[i, j]
            if n_gaps:
                fill_row(row, aside[i], zeros, precision, gaps, block)
            for k in range(size):
                value = row[k]
                for j in range(size):
                    slopes[j] += precision[k, j] * value
            # The precision of the cells that are left is the Schur complement of the gaps' block.
            for a in range(n_gaps):
                for b in range(a + 1):
                    u, v, share = np.uintp(gaps[a]), np.uintp(gaps[b]), block[a, b] * (1 + (a != b))
                    for j in range(size):
                        curvatures[j] -= share * precision[u, j] * precision[v, j]
            for j in range(size):
                residuals[i, j] = slopes[j] / np.sqrt(curvatures[j])
                n_changes += (abs(residuals[i, j]) > trims[j]) & ~aside[i, j]
            if n_changes:
                worst, most = 0, -1.0
                for j in range(size):
                    if abs(residuals[i, j]) > max(trims[j], most) and not aside[i, j]:
                        worst, most = j, abs(residuals[i, j])
                aside[i, worst] = True
                continue
            for a in range(n_gaps):
                j = gaps[a]
                residuals[i, j] = (z[i, j] - mean[j] - row[j]) / np.sqrt(block[a, a])
                if may_return[j] and abs(residuals[i, j]) <= trims[j]:
                    aside[i, j] = may_return[j] = False
                    n_changes += 1
