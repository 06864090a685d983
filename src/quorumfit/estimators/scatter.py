"""What `RobustPCA` and `RobustCovariance` share."""

from functools import partial
from typing import Any

from quorumfit.contracts import Layout
from quorumfit.data.bundles import bundling
from quorumfit.data.encoding import Request
from quorumfit.data.schema import Schema
from quorumfit.estimators.streaming import StreamingEstimator
from quorumfit.models.scatter.findings import degeneracies
from quorumfit.models.scatter.fit import ScatterFit
from quorumfit.models.scatter.model import ScatterModel
from quorumfit.models.scatter.pooling import ScatterPooling
from quorumfit.models.scatter.problem import Settings

#: Each shard sends, and the coordinator decomposes, a matrix with this many columns a round.
MAX_AXES = 2_000


class ScatterEstimator(StreamingEstimator):
    """An estimator of the centre and the principal axes of the rows that are not errors."""

    max_outliers: float
    trim: str
    refine: bool
    cutoff_: float
    _fit: ScatterFit

    def _shape(self, n_columns: int) -> tuple[int, bool]:
        """Return the number of components, and whether each column gets its own scale."""
        raise NotImplementedError

    def outlier_scores(self, X: Any) -> Any:
        """Return one score a row. A score above `cutoff_` marks an outlier; NaN, an empty row."""
        self._require_fit()
        return self._map_rows(partial(self._fit.scores, cutoff=self.cutoff_), X)

    def flag_outliers(self, X: Any) -> Any:
        """Return True for each row that the fit takes for an outlier."""
        self._require_fit()
        return self._map_rows(self._fit.flags, X)

    def _check_parameters(self) -> None:
        super()._check_parameters()
        self._require("trim", self.trim in ("auto", "always"), '"auto" or "always"')

    def _request(self, y: Any, sample_weight: Any, shards: Any) -> Request:
        request = super()._request(y, sample_weight, shards)
        return request._replace(bundling=bundling(self.refine, is_linear=False))

    def _model(self, schema: Schema, layout: Layout, n_shards: int, seed: int) -> ScatterModel:
        if schema.categories:
            raise ValueError(
                f"{type(self).__name__} needs numbers, but these columns hold text or categories: "
                f"{[column.name for column in schema.categories]}. Leave them out, name one as "
                "shards=, or encode them as dummies."
            )
        names = [column.name for column in schema.features]
        return ScatterModel(self._settings(schema), names, layout, n_shards, seed)

    def _pooling(self, schema: Schema) -> ScatterPooling:
        return ScatterPooling()

    def _degeneracies(self) -> list[str]:
        return degeneracies(self._fit, [column.name for column in self.schema_.features])

    def _settings(self, schema: Schema) -> Settings:
        n_components, own_scales = self._shape(len(schema.features))
        if n_components > MAX_AXES:
            raise ValueError(
                f"{type(self).__name__} was asked for {n_components:,} dimensions, and the limit "
                f"is {MAX_AXES:,}. Use RobustPCA with fewer components, or fewer columns."
            )
        most, always = float(self.max_outliers), self.trim == "always"
        return Settings(n_components, own_scales, most, always, self.fusion, bool(self.refine))
