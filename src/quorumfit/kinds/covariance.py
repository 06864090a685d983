"""`RobustCovariance`, as it is saved and shown."""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from quorumfit.contracts import Block, Floats
from quorumfit.estimators.summary import Summary, format_number
from quorumfit.kinds.base import ROW_NUMBER, Columns, Estimates, Measure, floats
from quorumfit.kinds.scatter import Scatter
from quorumfit.kinds.words import listed, named, number


class Covariance(Scatter):
    name = "covariance"
    estimator = "RobustCovariance"
    plain_name = "The plain covariance"

    @classmethod
    def suits(cls, record: Any) -> bool:
        return record.fit.n_components == len(record.schema.features)

    def predictions(self, block: Block) -> Columns:
        distances = self.outlier_scores(block)
        flags = pa.array(distances > self.model.cutoff_, mask=np.isnan(distances))
        return [("distance", floats(distances)), ("outlier", flags)]

    def outlier_map(self, usual: Block) -> tuple[Measure, Measure]:
        distance = Measure("Robust distance", lambda rows: rows.scores, [self.model.cutoff_])
        return ROW_NUMBER, distance

    def headline(self) -> str:
        return f"Estimated the centre and covariance of {listed(self.feature_names)}."

    def rule(self, outliers: Block) -> str:
        cutoff = number(self.model.cutoff_)
        return (
            f"Each lies past a robust distance of {cutoff}, and was set aside.{self._or_by_cells()}"
        )

    def compare(self, plain: Any, inliers: Block) -> tuple[bool, str]:
        model, ours, theirs = self.model, _deviations(self.model), _deviations(plain)
        drift = np.abs(plain.location_ - model.location_) + np.abs(theirs - ours)
        changes = np.nan_to_num(drift / ours)
        at = int(changes.argmax())
        twist = np.abs(_correlations(plain) - _correlations(model)).max()
        return max(changes[at], twist) < 0.1, (
            f"It puts {named(self.feature_names[at])} at "
            f"{number(plain.location_[at])} ± {number(theirs[at])} instead of "
            f"{number(model.location_[at])} ± {number(ours[at])}. Its correlations differ from "
            f"these by up to {twist:.2f}."
        )

    def estimates(self, summary: Summary, plain: Any | None, max_columns: int) -> Estimates:
        """A matrix that is too wide to read is shown by column."""
        if summary.table.shape[1] <= max_columns:
            return super().estimates(summary, plain, max_columns)
        names, ours = pd.Index(self.feature_names, name="column"), _correlations(self.model)
        np.fill_diagonal(ours, 0)
        partners = np.abs(ours).argmax(axis=1)
        numbers = {"centre": self.model.location_, "deviation": _deviations(self.model)}
        numbers["correlation"] = ours[np.arange(len(ours)), partners]
        if plain is not None:
            numbers |= {"plain centre": plain.location_, "plain deviation": _deviations(plain)}
        cells = pd.DataFrame(numbers, names).map(format_number)
        cells.insert(2, "most correlated with", names[partners].where(ours.any(axis=1), ""))
        return Estimates(cells, words=[2])

    def json_keys(self, summary: Summary) -> dict[str, Any]:
        names = "location", "covariance", "rank"
        return {"features": self.feature_names} | {n: getattr(self.model, f"{n}_") for n in names}


def _deviations(model: Any) -> Floats:
    return np.sqrt(model.covariance_.diagonal())


def _correlations(model: Any) -> Floats:
    """A constant column is correlated only with itself."""
    with np.errstate(all="ignore"):
        deviations = _deviations(model)
        matrix = np.nan_to_num(model.covariance_ / deviations / deviations[:, None])
    np.fill_diagonal(matrix, 1)
    return matrix
