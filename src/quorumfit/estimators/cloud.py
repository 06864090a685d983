"""What `RobustPCA` and `RobustCovariance` share."""

from functools import partial
from typing import Any

from quorumfit.contracts import Layout
from quorumfit.data.schema import Schema
from quorumfit.estimators.streaming import StreamingEstimator
from quorumfit.models.cloud.fit import CloudFit, degeneracies
from quorumfit.models.cloud.model import CloudModel, Settings
from quorumfit.models.cloud.pooling import CloudPooling

#: Each shard sends, and the coordinator decomposes, a matrix with this many columns a round.
MAX_AXES = 2_000


class CloudEstimator(StreamingEstimator):
    """An estimator of the centre and the principal axes of the majority of the rows."""

    max_outliers: float
    refine: bool
    cutoff_: float
    _fit: CloudFit

    def _shape(self, n_columns: int) -> tuple[int, bool]:
        """Return the number of components, and whether each column gets its own scale."""
        raise NotImplementedError

    def outlier_scores(self, X: Any) -> Any:
        """Return one score a row. A score above `cutoff_` marks an outlier; NaN, a missing cell."""
        self._require_fit()
        return self._map_rows(partial(self._fit.scores, cutoff=self.cutoff_), X)

    def flag_outliers(self, X: Any) -> Any:
        """Return True for each row that the fit takes for an outlier."""
        self._require_fit()
        return self._map_rows(self._fit.flags, X)

    def _model(self, schema: Schema, layout: Layout, n_shards: int, seed: int) -> CloudModel:
        if schema.categories:
            raise ValueError(
                f"{type(self).__name__} needs numbers, but these columns hold text or categories: "
                f"{[column.name for column in schema.categories]}. Leave them out, name one as "
                "shards=, or encode them as dummies."
            )
        names = [column.name for column in schema.features]
        return CloudModel(self._settings(schema), names, layout, n_shards, seed)

    def _pooling(self, schema: Schema) -> CloudPooling:
        return CloudPooling()

    def _degeneracies(self) -> list[str]:
        return degeneracies(self._fit, [column.name for column in self.schema_.features])

    def _settings(self, schema: Schema) -> Settings:
        n_components, own_scales = self._shape(len(schema.features))
        if n_components > MAX_AXES:
            raise ValueError(
                f"{type(self).__name__} was asked for {n_components:,} dimensions, and the limit "
                f"is {MAX_AXES:,}. Use RobustPCA with fewer components, or fewer columns."
            )
        most = float(self.max_outliers)
        return Settings(n_components, own_scales, most, self.fusion, bool(self.refine))
