"""`RobustLogisticRegression`, as it is saved and shown."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from quorumfit.contracts import Block
from quorumfit.estimators.coefficients import intercept_name
from quorumfit.estimators.summary import Summary
from quorumfit.kinds.base import Columns, Measure, ShardGaps, floats
from quorumfit.kinds.linear import Linear, keys_by_term
from quorumfit.kinds.words import listed
from quorumfit.records.linear import Labels


class Classification(Linear):
    name = "logistic"
    estimator = "RobustLogisticRegression"
    plain_name = "Plain logistic regression"

    @classmethod
    def suits(cls, record: Any) -> bool:
        return isinstance(record.fit.responses[0].noise, Labels)

    @property
    def _has_tags(self) -> bool:
        return len(self.target_names) > 1

    @property
    def _outcomes(self) -> list[Any]:
        """The classes, or the names of the tags."""
        return (
            self.target_names if self._has_tags else [*self.model.schema_.design.targets[0].levels]
        )

    def predictions(self, block: Block) -> Columns:
        answers = self.model.predict(block).reshape(len(block.rows), -1).T
        chances = zip(self._outcomes, self.model.predict_proba(block).T, strict=True)
        return [
            *(
                (f"prediction_{t.name}" if self._has_tags else "prediction", _classes(t.levels, a))
                for t, a in zip(self.model.schema_.design.targets, answers, strict=True)
            ),
            *((f"probability_{outcome}", floats(chance)) for outcome, chance in chances),
        ]

    def outlier_map(self, usual: Block) -> tuple[Measure, Measure]:
        score = Measure("Outlier score", lambda rows: rows.scores, [self.model.cutoff_])
        return self._leverage(usual), score

    def shard_gaps(self) -> ShardGaps:
        has_several = len(self.fit.predictors) > 1
        prefixes = [f"{outcome}: " for outcome in self._outcomes] if has_several else [""]
        return self._slope_gaps("Shift of a typical row's log odds", 1.0, prefixes)

    def headline(self) -> str:
        return f"Classified {listed(self.target_names)} by {listed(self.feature_names)}."

    def rule(self, outliers: Block) -> str:
        far = self.fit.leverage is not None and self.fit.leverage.limits_any_row
        other = ", or far-out features that its label does not bear out" * far
        return f"By the fit, each has a label that is more likely wrong than right{other}."

    def compare(self, plain: Any, inliers: Block) -> tuple[bool, str]:
        model, recoded = self.model, self._recoded(inliers, plain)
        shifts = np.abs(model.predict_proba(inliers) - plain.predict_proba(recoded)).max(axis=1)
        differs = (model.predict(inliers) != plain.predict(recoded)).reshape(len(shifts), -1)
        return shifts.mean() < 0.01, (
            f"{self._largest_change(plain)} For the inliers, its probabilities differ from these "
            f"by {100 * shifts.mean():.1f} points on average, and its answer in "
            f"{differs.any(axis=1).mean():.1%} of the rows."
        )

    def json_keys(self, summary: Summary) -> dict[str, Any]:
        """Two classes have one logit, laid out like a regression. Else each value is by logit."""
        model, setting = self.model, self.record.parameters["label_noise"]
        terms = [intercept_name(model.schema_)] * bool(self.fit.predictors[0].free[0])
        terms += model.coef_names_.tolist()
        logits = [
            keys_by_term(
                model.schema_,
                intercept,
                summary.table.iloc[start : start + len(terms)].set_axis(terms),
            )
            for start, intercept in zip(
                range(0, len(summary.table), len(terms)), model.intercept_, strict=True
            )
        ]
        by_logit = {
            key: dict(zip(self._outcomes, (logit[key] for logit in logits), strict=False))
            for key in logits[0]
        }
        return {
            "target": self.target_names if self._has_tags else self.target_names[0],
            "classes": self._outcomes,
            **(logits[0] if len(logits) == 1 else by_logit),
            **self._shared_keys(summary),
            "label_noise": model.label_noise_,
            "label_noise_option": {True: "yes", False: "no"}.get(setting, setting),
            "label_noise_found": bool(model.label_noise_.any()),
        }


def _classes(levels: Sequence[Any], answers: Any) -> pa.Array:
    """Return labels with one type for all pieces, whether or not some rows have none."""
    known = pd.Index(levels, tupleize_cols=False)
    codes = known.get_indexer(answers)
    spelt = pa.array(levels if known.dtype.kind in "biuf" else map(str, levels))
    return spelt.take(pa.array(codes, mask=codes < 0))
