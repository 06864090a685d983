"""What the kinds of generalised linear model share."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import chdtri

from quorumfit.contracts import Block, Floats
from quorumfit.data.schema import Schema, recode
from quorumfit.estimators.coefficients import intercept_name, term_names
from quorumfit.estimators.formula import expansion_of, own_numbers
from quorumfit.estimators.summary import Summary, format_number
from quorumfit.kinds.base import Estimates, Kind, Measure, NothingToPlot, ScoredRows, ShardGaps
from quorumfit.kinds.words import named, number
from quorumfit.numerics.usual import are_usual, normal_limits
from quorumfit.records import LinearRecord

_ROWS_A_COLUMN = 5
_FARTHEST = 1e60  # in scales, so that squares stay finite


class Linear(Kind):
    """A model with targets and a table of coefficients."""

    fit_record = LinearRecord

    @property
    def fit(self) -> LinearRecord:
        assert isinstance(self.record.fit, LinearRecord)
        return self.record.fit

    @property
    def target_names(self) -> list[Any]:
        return [column.name for column in self.model.schema_.design.targets]

    def outlier_scores(self, block: Block) -> Floats:
        return self.model.outlier_scores(block, None)

    def estimates(self, summary: Summary, plain: Any | None, max_columns: int) -> Estimates:
        cells = summary.formatted()
        if plain is not None:
            cells[self.plain_name.lower()] = list(map(format_number, self._coefficients_of(plain)))
        return Estimates(cells)

    def _shared_keys(self, summary: Summary) -> dict[str, Any]:
        """Return the part of `--json` that is alike for all linear models."""
        keys: dict[str, Any] = {
            "tests": {} if summary.tests is None else summary.tests.to_dict("index")
        }
        if expansion := expansion_of(self.model.schema_):
            keys["formula"] = expansion.formula.text
        if self.model.schema_.site:
            keys["site_effects"] = self.model.site_effects_.to_dict()
        return keys

    def _leverage(self, usual: Block) -> Measure:
        """Measure the numeric features by the covariance of those usual rows that lie near."""
        n_rows, n_numbers = usual.numbers.shape
        if not n_numbers:
            raise NothingToPlot(
                "An outlier map needs a numeric feature. Plot the residuals instead."
            )
        center = np.quantile(usual.numbers, 0.5, 0, method="nearest")
        scale = self.fit.scaling.scale[own_numbers(self.model.schema_)]

        def standardized(cells: Any) -> Floats:
            with np.errstate(over="ignore"):
                return ((cells.astype(np.float64) - center) / scale).clip(-_FARTHEST, _FARTHEST)

        z = standardized(usual.numbers)
        near = z[are_usual(np.square(z).sum(axis=1), *normal_limits(n_numbers)[0])]
        # Too few rows for a covariance leave each column to be measured alone.
        whitener, rank = None, n_numbers
        if n_rows >= _ROWS_A_COLUMN * n_numbers:
            variances, axes = np.linalg.eigh(np.atleast_2d(np.cov(near.T)))
            live = variances > 1e-10 * max(variances[-1], 1)
            whitener, rank = axes[:, live] / np.sqrt(variances[live]), max(int(live.sum()), 1)

        def distances(rows: ScoredRows) -> Floats:
            offsets = standardized(rows.block.numbers) - near.mean(axis=0)
            return np.linalg.norm(offsets if whitener is None else offsets @ whitener, axis=1)

        return Measure("Robust distance of the features", distances, [chdtri(rank, 0.025) ** 0.5])

    def _slope_gaps(self, label: str, unit: float, prefixes: list[str]) -> ShardGaps:
        """Compare each predictor's slopes, under its prefix, in multiples of `unit`."""
        schema, first = self.model.schema_, self.fit.predictors[0]
        # A shard that lacks a level has another baseline, so only slopes can be compared.
        terms = np.arange(int(bool(schema.design.categories)), 1 + len(schema.design.numbers))
        terms = terms[first.free[terms] & first.estimable[terms]]
        own = np.array(term_names(schema), dtype=object)[terms]
        names = [prefix + name for prefix in prefixes for name in own]
        gaps = self.fit.shard_estimates - [one.estimate for one in self.fit.predictors]
        gaps = gaps[:, :, terms].reshape(len(gaps), len(names)) / unit
        return ShardGaps(label, names, np.arange(len(gaps)), gaps)

    def _largest_change(self, plain: Any) -> str:
        """Name the coefficient that moves by the most standard errors."""
        ours, theirs = self.model.summary().table, self._coefficients_of(plain)
        gaps, errors = np.abs(theirs - ours.estimate.to_numpy()), ours.stderr.to_numpy()
        moves = np.nan_to_num(gaps / errors if (errors > 0).any() else gaps)
        moves[[intercept_name(self.model.schema_) in str(name) for name in ours.index]] = -1
        at = int(moves.argmax())
        return (
            f"It puts the coefficient of {named(ours.index[at])} at {number(theirs[at], 4)} "
            f"instead of {number(ours.estimate.iloc[at], 4)}."
        )

    def _coefficients_of(self, plain: Any) -> Floats:
        """Return the plain fit's coefficients, in the order of the model's summary."""
        ours, theirs = self.model.summary().table.index, plain.summary().table.estimate
        by_position = theirs.index.equals(ours) or (
            not self.record.schema.named and len(theirs) == len(ours)
        )
        return (theirs if by_position else theirs.reindex(ours)).to_numpy()

    def _recoded(self, block: Block, plain: Any) -> Block:
        """Restate level codes for the plain fit, which may have met the levels in another order."""
        codes = block.codes.copy()
        pairs = zip(self.model.schema_.categories, plain.schema_.categories, strict=True)
        for at, (ours, theirs) in enumerate(pairs):
            codes[:, at] = recode(theirs, codes[:, at], ours.levels)
        return replace(block, codes=codes)


def keys_by_term(schema: Schema, intercept: float, table: pd.DataFrame) -> dict[str, Any]:
    """Return one predictor's part of `--json`."""
    limits = table[["lower", "upper"]].to_numpy()
    return {
        "intercept": intercept,
        "coefficients": table.estimate.drop(intercept_name(schema), errors="ignore").to_dict(),
        "standard_errors": table.stderr.to_dict(),
        "p_values": table.p_value.to_dict(),
        "confidence_intervals": dict(zip(table.index, limits, strict=True)),
        "not_estimable": table.index[~table.estimable].tolist(),
    }
