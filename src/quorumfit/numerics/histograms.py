"""Histograms of the logarithms of sizes, and the point at which their tail stops thinning."""

import numpy as np
from numpy.typing import NDArray

from quorumfit.contracts import Floats
from quorumfit.numerics.compiling import kernel
from quorumfit.numerics.standardize import FAST_MATH

#: Bins of the logarithm, from e⁻⁴ to e¹² typical sizes. The outer two take all that lies beyond.
BIN, LOWEST, N_BINS = 0.1, -4.0, 160
#: The hazard rate is estimated from at least this many rows, which gives it an error of a quarter.
_ROWS_FOR_A_RATE, _RATE_BINS = 20, 5
#: A deviance that chance exceeds about once in a thousand tails.
_SIGNIFICANT = 13.8
#: Sub-points over which a rounded value is spread.
_N_BLURS = 4
_LOG_2 = float(np.log(2))


@kernel(fastmath=FAST_MATH)
def _add(sizes: Floats, weights: Floats, strata: NDArray[np.intp], counts: Floats) -> None:
    """Add signed sizes to `counts[stratum, is positive]`, and overwrite them and `strata`.

    Each is shared between the two nearest bins, so that counts are continuous in the data.
    """
    for i in range(len(sizes)):
        bits = np.float64(sizes[i]).view(np.int64)
        # The library's logarithm does not vectorise. This series for the mantissa's is within 1e-6.
        mantissa, exponent = (bits & (2**52 - 1)) * 2.0**-52, np.int32((bits >> 52) & 2_047)
        strata[i] = 2 * strata[i] + (bits > 0)
        t = mantissa / (2 + mantissa)
        s = t * t
        log = (exponent - 1_023) * _LOG_2 + 2 * t * (
            1 + s * (1 / 3 + s * (1 / 5 + s * (1 / 7 + s / 8.2)))
        )
        sizes[i] = min(max((log - LOWEST) * (1 / BIN) - 0.5, 0.0), N_BINS - 1.000001)
    for i in range(len(sizes)):
        stratum, side, lower = np.uintp(strata[i] >> 1), np.uintp(strata[i] & 1), np.uintp(sizes[i])
        upper_share = weights[i] * (sizes[i] - lower)
        counts[stratum, side, lower] += weights[i] - upper_share
        counts[stratum, side, lower + np.uintp(1)] += upper_share


@kernel()
def count_cells(cells: Floats, center: Floats, counts: Floats) -> None:
    """Add each column's distances from its centre to `counts[column, is above]`, but no zeros."""
    sizes = np.empty(len(cells))
    weights = np.empty(len(cells))
    columns = np.empty(len(cells), np.intp)
    for j in range(len(center)):
        for i in range(len(cells)):
            sizes[i], weights[i], columns[i] = cells[i, j] - center[j], cells[i, j] != center[j], j
        _add(sizes, weights, columns, counts)


@kernel()
def count_residuals(
    residuals: Floats,
    scales: Floats,
    weights: Floats,
    fitted: Floats,
    edges: Floats,
    step: float,
    counts: Floats,
) -> None:
    """Add residuals, in their scales, to `counts[stratum of the fitted value, is positive]`.

    A target that was rounded to a `step` is spread over it, or its tail would be all gaps.
    """
    n_rows, is_coarse = len(residuals), False
    sizes, shares, strata = np.empty(n_rows), np.empty(n_rows), np.empty(n_rows, np.intp)
    for i in range(n_rows if step > 0 else 0):
        is_coarse |= step > BIN * scales[i]
    n_blurs = _N_BLURS if is_coarse else 1
    for blur in range(n_blurs):
        offset = step * ((blur + 0.5) / n_blurs - 0.5)
        for i in range(n_rows):
            sizes[i] = (residuals[i] + offset * (step > BIN * scales[i])) / scales[i]
            shares[i], strata[i] = weights[i] / n_blurs, 0
        for edge in edges:
            for i in range(n_rows):
                strata[i] += fitted[i] > edge
        _add(sizes, shares, strata, counts)


@kernel()
def rescaled(counts: Floats, ratios: Floats) -> Floats:
    """Restate each stratum's histograms in a unit that is so many times as large."""
    moved = np.zeros(counts.shape)
    for at in range(len(counts)):
        shift = min(max(N_BINS - np.log(ratios[at]) / BIN, 0.0), 2.0 * N_BINS)
        whole, share = int(shift) - N_BINS, shift - int(shift)
        for side in range(counts.shape[1]):
            for b in range(N_BINS):
                upper_share = counts[at, side, b] * share
                moved[at, side, min(max(b + whole, 0), N_BINS - 1)] += (
                    counts[at, side, b] - upper_share
                )
                moved[at, side, min(max(b + whole + 1, 0), N_BINS - 1)] += upper_share
    return moved


@kernel()
def find_collapse(counts: Floats, keep: float, width: int, drop: float) -> tuple[float, bool]:
    """Return the place, in bins, at which honest sizes end, and whether any row lies past it.

    That is in the first window, `width` bins or more wide and past the share `keep` of the rows,
    whose hazard rate is significantly below `drop` times the highest rate before it. Each row of
    `counts` is a tail with a rate of its own, or the end of a short one would pass for a collapse.
    """
    n_tails, end = len(counts), 0
    seen, exposed = np.zeros((n_tails, N_BINS + 1)), np.zeros((n_tails, N_BINS + 1))
    rates, last, both, total = np.zeros(n_tails), np.zeros(n_tails), np.zeros(N_BINS), 0.0
    for t in range(n_tails):
        for b in range(N_BINS):
            seen[t, b + 1], both[b] = seen[t, b] + counts[t, b], both[b] + counts[t, b]
            end = max(end, b + 1) if counts[t, b] > 1e-9 else end
        for b in range(N_BINS):
            exposed[t, b + 1] = exposed[t, b] + seen[t, N_BINS] - seen[t, b] - counts[t, b] / 2
        total += seen[t, N_BINS]
    passed = rate = 0.0
    for b in range(1, end + 1):
        passed += both[b - 1]
        for t in range(n_tails):
            rates[t] = max(rates[t], _hazard(seen[t], exposed[t], b, max(width, _RATE_BINS)))
            if counts[t, b - 1] > 1e-9:
                rate = last[t] = max(rates[t], _hazard(seen[t], exposed[t], b, np.intp(_RATE_BINS)))
        for doublings in range(4 if passed >= keep * total * (1 - 1e-9) else 0):
            stop = min(max(b + (width << doublings), _next_row(both, b)), end)
            found = due = if_empty = 0.0
            for t in range(n_tails):
                found += seen[t, stop] - seen[t, b]
                due += rates[t] * (exposed[t, stop] - exposed[t, b])
                if_empty += last[t] * (exposed[t, stop] - exposed[t, b])
            if stop - b < width or (doublings == 0 and 2 * found > total - passed):
                break
            # A lump can raise the latest rate, which is therefore trusted only across a true gap.
            due = if_empty if found < 1e-9 else due
            if found < drop * due:
                due *= (1 + drop) / 2
                if 2 * (due - found + found * np.log(found / due + 1e-300)) > _SIGNIFICANT:
                    return _thinnest(both, b, stop, _margin(rate)), True
    return end + _margin(rate), False


@kernel()
def _hazard(seen: Floats, exposed: Floats, b: int, width: int) -> float:
    """Return the rate in the window that ends at bin b, widened until it holds enough rows."""
    least, back = min(_ROWS_FOR_A_RATE, seen[N_BINS] / 4), max(b - width, 0)
    while back > 0 and seen[b] - seen[back] < least:
        back -= 1
    count = seen[b] - seen[back]
    if count < least or count <= 0:
        return 0.0
    return count / (count + 1) * count / (exposed[b] - exposed[back])


@kernel()
def _margin(rate: float) -> float:
    """Return the bins past the last row at which one more would be a significant collapse."""
    return min(max(_SIGNIFICANT / 2 / (rate + 1e-9), 3.0), 20.0)


@kernel()
def _thinnest(counts: Floats, start: int, stop: int, margin: float) -> float:
    """Return the emptiest place in a window; in a true gap, as far in as is safe."""
    best, least = start, np.inf
    for b in range(start, stop):
        around = counts[b - 1] + 2 * counts[b] + counts[min(b + 1, N_BINS - 1)]
        if around < least - 1e-9:
            best, least = b, around
    return best + min((_next_row(counts, best + 1) - best) / 2, margin)


@kernel()
def _next_row(counts: Floats, b: int) -> int:
    while b < N_BINS and counts[b] <= 1e-9:
        b += 1
    return b


@kernel()
def truncated_scales(
    counts: Floats, share: float, unit: float, limit: float, scales: Floats, n_rows: Floats
) -> None:
    """Find, for each stratum's histograms, the scale of the sizes within `limit` times that scale.

    The scale is their quantile `share`, over `unit`. Also give the number of those sizes.
    """
    below = np.zeros(N_BINS + 1)
    for at in range(len(counts)):
        scale = 1.0
        for b in range(N_BINS):
            below[b + 1] = below[b] + (counts[at, 0, b] + counts[at, 1, b])
        for _ in range(8):
            place = min(max((np.log(limit * scale) - LOWEST) / BIN, 1.0), N_BINS - 1e-9)
            b = int(place)
            n_rows[at] = below[b] + (place - b) * (below[b + 1] - below[b])
            if not n_rows[at] > 0:
                break
            while below[b] > share * n_rows[at]:
                b -= 1
            place = b + (share * n_rows[at] - below[b]) / (below[b + 1] - below[b])
            scale = np.exp(LOWEST + BIN * place) / unit
        scales[at] = scale
