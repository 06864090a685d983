"""`RobustLogisticRegression`."""

from collections.abc import Mapping
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin

from quorumfit.contracts import Floats, Layout
from quorumfit.data.encoding import layout_of
from quorumfit.data.schema import Column, Schema
from quorumfit.estimators.base import QuorumEstimator
from quorumfit.estimators.coefficients import (
    level_starts,
    shown_terms,
    term_names,
    term_table,
)
from quorumfit.estimators.summary import Summary, row_facts
from quorumfit.models.linear.terms import Terms
from quorumfit.models.logistic.applying import Classifier
from quorumfit.models.logistic.model import LogisticModel, Settings
from quorumfit.models.logistic.result import LogisticFit

#: Each shard sends a matrix with a row and a column for each coefficient of a target.
MAX_CLASSES, MAX_COEFFICIENTS = 100, 5_000


class RobustLogisticRegression(ClassifierMixin, QuorumEstimator):
    """Logistic regression for labels of which some are wrong, from sources of which some are bad.

    The model is a softmax whose label is, with a fitted chance, replaced by a random one. Shards
    and far-out rows whose labels it foretells worse than chance are set aside. y may have two
    classes, more, or several columns of two values each (tags).

    Parameters
    ----------
    alpha : float or "auto", default="auto"
        The ridge penalty, 1 / C of scikit-learn's `LogisticRegression`. "auto" is a weak penalty
        on robustly scaled features, so it does not depend on their units.
    fit_intercept : bool, default=True
    class_weight : dict or "balanced", optional
        The weight of each class. "balanced" gives all classes the same total.
    max_outliers : float, default=0.5
        The largest share of a class's labels that may be wrong. Zero is the plain fit.
    n_shards, fusion, refine, engine, timeout, random_state
        As for `RobustRegression`.

    Attributes
    ----------
    classes_ : ndarray of shape (n_classes,)
        For tags, their positions.
    coef_, stderr_ : ndarray of shape (n_logits, n_coefficients)
        One row for two classes; otherwise one a class, or one a tag.
    intercept_, intercept_stderr_ : ndarray of shape (n_logits,)
    coef_names_ : ndarray of shape (n_coefficients,)
    label_noise_ : ndarray of shape (n_classes,), or (n_tags, 2)
        The chance that a row of another class is given this label.
    cutoff_ : float
        0.5: a row is flagged when one of its labels is more likely wrong than right.
    outlier_mask_, shards_, notes_, n_rows_, n_missing_, n_outliers_, n_rounds_, bytes_sent_
        As for `RobustRegression`.
    """

    _targets = "labels"
    _fit: LogisticFit

    def __init__(
        self,
        alpha: float | str = "auto",
        *,
        fit_intercept: bool = True,
        class_weight: Any = None,
        max_outliers: float = 0.5,
        n_shards: int | str = "auto",
        fusion: str = "median",
        refine: bool = True,
        engine: Any = None,
        timeout: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.max_outliers = max_outliers
        self.n_shards = n_shards
        self.fusion = fusion
        self.refine = refine
        self.engine = engine
        self.timeout = timeout
        self.random_state = random_state

    def decision_function(self, X: Any) -> Any:
        """Return the log odds of the second of two classes, or else a column a class or tag."""
        return self._map_rows(self._classifier().decisions, X)

    def predict_proba(self, X: Any) -> Any:
        """Return the chance of each true class, or of each tag; NaN for an incomplete row."""
        return self._map_rows(self._classifier().chances, X)

    def predict_log_proba(self, X: Any) -> Any:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X))

    def predict(self, X: Any) -> Any:
        """Return each row's likeliest class or tags; a missing value for an incomplete row."""
        return self._map_rows(self._classifier().labels, X)

    def outlier_scores(self, X: Any, y: Any) -> Any:
        """Return the chance that each row's label, or its most doubtful tag, is wrong."""
        return self._doubts(X, y, suspect=False)

    def _doubts(self, X: Any, y: Any, suspect: bool) -> Any:
        self._require_fit()
        terms = Terms.of(layout_of(self.schema_), self._fit.frame, 0.0)
        return self._map_rows(partial(self._fit.doubts, terms, suspect=suspect), X, y)

    def flag_outliers(self, X: Any, y: Any) -> Any:
        """Flag the rows whose score is above `cutoff_`."""
        return self.outlier_scores(X, y) > self.cutoff_

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the complete rows whose labels are all predicted."""
        scores = np.asarray(self._map_rows(self._classifier().hits, X, y))
        complete = ~np.isnan(scores)
        weights = None if sample_weight is None else np.asarray(sample_weight)[complete]
        return float(np.average(scores[complete], weights=weights))

    def summary(self, level: float = 0.95, clustered: bool = False) -> Summary:
        """Return the coefficients with sandwich standard errors, as `RobustRegression` does.

        With several logits, each term is prefixed by its class or tag.
        """
        self._require_fit()
        targets = self.schema_.targets
        names = [t.name for t in targets] if self._has_tags else self.classes_
        tables = [term_table(self.schema_, fit, level, clustered) for fit in self._fit.logits]
        if len(tables) > 1:
            pairs = zip(names, tables, strict=True)
            tables = [table.add_prefix(f"{name}: ", axis=0) for name, table in pairs]
        facts = row_facts(self) | {"Label noise": f"{self.label_noise_.mean():.1%}"}
        if len(tables) == 1:
            facts["Log odds of"] = f"{names[1]} against {names[0]}"
        facts["Intervals"] = f"{100 * level:g}%" + (", clustered by shard" if clustered else "")
        title = f"Robust classification of {', '.join(str(target.name) for target in targets)}"
        return Summary(title, facts, pd.concat(tables).rename_axis("term"), self.notes_)

    @property
    def _has_tags(self) -> bool:
        return len(self.schema_.targets) > 1

    def _classifier(self) -> Classifier:
        self._require_fit()
        classes = np.array([_classes(target) for target in self.schema_.targets])
        return Classifier(self._fit.logits, level_starts(self.schema_), classes)

    def _model(self, schema: Schema, layout: Layout, n_shards: int, seed: int) -> LogisticModel:
        is_auto = isinstance(self.alpha, str) and self.alpha == "auto"
        is_penalty = isinstance(self.alpha, Real) and 0 <= float(self.alpha) < np.inf
        self._require("alpha", is_auto or is_penalty, '"auto" or a number that is not negative')
        for target in schema.targets:
            _check_classes(target, len(schema.targets), len(term_names(schema)))
        settings = Settings(
            fit_intercept=bool(self.fit_intercept),
            alpha=None if is_auto else float(self.alpha),
            class_weights=self._class_weights(schema),
            max_outliers=float(self.max_outliers),
            fusion=self.fusion,
            refine=self.refine,
        )
        n_classes = [len(target.levels) for target in schema.targets]
        return LogisticModel(settings, layout, n_classes, n_shards, seed)

    def _class_weights(self, schema: Schema) -> tuple[Floats, ...] | None:
        given = self.class_weight or {}
        if given == "balanced":
            return None
        classes = {level for target in schema.targets for level in target.levels}
        is_valid = isinstance(given, Mapping) and all(0 <= w < np.inf for w in given.values())
        # As in scikit-learn, a fold may lack a class so long as the others all have a weight.
        is_valid = is_valid and (set(given) <= classes or classes <= set(given))
        wanted = f'None, "balanced", or weights for some of the classes {sorted(classes, key=str)}'
        self._require("class_weight", is_valid, wanted)
        return tuple(np.array([given.get(c, 1.0) for c in t.levels], float) for t in schema.targets)

    def _adopt(self, fit: LogisticFit) -> None:
        self._fit, targets = fit, self.schema_.targets
        shown, names = shown_terms(self.schema_, fit.logits[0]), term_names(self.schema_)
        coefficients = np.array([logit.coefficients() for logit in fit.logits])
        errors = np.array([logit.standard_errors() for logit in fit.logits])
        self.intercept_, self.coef_ = coefficients[:, 0], coefficients[:, shown]
        self.intercept_stderr_, self.stderr_ = errors[:, 0], errors[:, shown]
        self.coef_names_ = np.array([names[term] for term in shown], dtype=object)
        self.classes_ = np.arange(len(targets)) if self._has_tags else _classes(targets[0])
        noise = np.array([own[-len(targets[0].levels) :] for own in fit.estimate.parameters])
        self.label_noise_ = noise if self._has_tags else noise[0]
        self.cutoff_ = 0.5

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _check_classes(target: Column, n_targets: int, n_terms: int) -> None:
    name, n_classes = target.name, len(target.levels)
    if any(isinstance(level, float) and not level.is_integer() for level in target.levels):
        raise ValueError(
            f"Unknown label type: {name!r} holds continuous values, not classes. "
            "Use RobustRegression, or cut it into classes."
        )
    if n_classes < 2:
        found = f"only one class, {target.levels[0]!r}" if n_classes else "no class, only NaN"
        raise ValueError(f"The target {name!r} has {found}. Classification needs at least two.")
    if n_targets > 1 and n_classes > 2:
        raise ValueError(
            f"With several targets each must be a tag of two values, but {name!r} has "
            f"{n_classes}. Fit a model of its own to it."
        )
    if n_classes > MAX_CLASSES or (n_classes - 1) * n_terms > MAX_COEFFICIENTS:
        raise ValueError(
            f"The target {name!r} has {n_classes:,} classes, with {n_terms:,} coefficients each. "
            f"The limits are {MAX_CLASSES} classes and {MAX_COEFFICIENTS:,} coefficients in all. "
            "Merge classes, or use fewer features."
        )


def _classes(target: Column) -> NDArray[Any]:
    return pd.Index(target.levels, tupleize_cols=False).to_numpy()
