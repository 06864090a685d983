"""`RobustPCA`, as it is saved and shown."""

from typing import Any

import numpy as np
import pyarrow as pa
from scipy.linalg import subspace_angles

from quorumfit.contracts import Block
from quorumfit.estimators.scatter_summary import component_names
from quorumfit.estimators.summary import Summary
from quorumfit.kinds.base import ROW_NUMBER, Columns, Measure, floats
from quorumfit.kinds.scatter import Scatter
from quorumfit.kinds.words import counted, listed, number


class PCA(Scatter):
    name = "pca"
    estimator = "RobustPCA"
    plain_name = "Plain PCA"
    own_plots = ("scores", "scree")

    def predictions(self, block: Block) -> Columns:
        model = self.model
        scores, outlier_scores = np.asarray(model.transform(block)).T, self.outlier_scores(block)
        return [
            *zip(component_names(len(scores)), map(floats, scores), strict=True),
            ("score_distance", floats(model.score_distances(block))),
            ("orthogonal_distance", floats(model.orthogonal_distances(block))),
            ("outlier", pa.array(outlier_scores > model.cutoff_, mask=np.isnan(outlier_scores))),
        ]

    def outlier_map(self, usual: Block) -> tuple[Measure, Measure]:
        model = self.model
        if model.n_components_ == model.n_features_in_:
            return ROW_NUMBER, Measure("Outlier score", lambda rows: rows.scores, [model.cutoff_])
        along, off = model.score_distances, model.orthogonal_distances
        return (
            Measure("Score distance", lambda rows: along(rows.block), [model.score_cutoff_]),
            Measure("Orthogonal distance", lambda r: off(r.block), [model.orthogonal_cutoff_]),
        )

    def headline(self) -> str:
        components = counted(self.model.n_components_, "principal component")
        return f"Found {components} of {listed(self.feature_names)}."

    def quality(self) -> str:
        share = self.model.explained_variance_ratio_.sum()
        return f"The share of the inliers' variance that is explained is {share:.1%}."

    def rule(self, outliers: Block) -> str:
        rule = "Each lies too far along the components or too far off them, and was set aside."
        return rule + self._or_by_cells()

    def compare(self, plain: Any, inliers: Block) -> tuple[bool, str]:
        model = self.model
        count = max(min(model.n_components_, model.n_features_in_ - 1), 1)
        angles = subspace_angles(model.components_[:count].T, plain.components_[:count].T)
        angle = np.degrees(angles[0])
        ours, theirs = model.explained_variance_[0], plain.explained_variance_[0]
        return angle < 3 and abs(theirs - ours) <= 0.1 * ours, (
            f"Its components turn away from these by up to {angle:.1f}°, and the first has a "
            f"variance of {number(theirs)} instead of {number(ours)}."
        )

    def json_keys(self, summary: Summary) -> dict[str, Any]:
        names = "mean", "scale", "components", "explained_variance", "explained_variance_ratio"
        return {"features": self.feature_names} | {n: getattr(self.model, f"{n}_") for n in names}
