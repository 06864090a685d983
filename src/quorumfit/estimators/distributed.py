"""Algorithm 1 of the paper, around any learner."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray
from sklearn.base import MetaEstimatorMixin, TransformerMixin, clone, is_classifier, is_regressor
from sklearn.covariance import EmpiricalCovariance
from sklearn.decomposition import PCA, IncrementalPCA, TruncatedSVD
from sklearn.linear_model import RANSACRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from quorumfit.contracts import Floats, Layout
from quorumfit.data.encoding import TargetKind
from quorumfit.data.schema import Schema
from quorumfit.estimators.base import QuorumEstimator
from quorumfit.estimators.trimmed import TrimmedPCA, TrimmedRegression
from quorumfit.models.learner import families
from quorumfit.models.learner.applying import Apply
from quorumfit.models.learner.design import Design
from quorumfit.models.learner.model import LearnerFit, LearnerModel
from quorumfit.models.learner.questions import Setting


def _learner_has(method: str) -> Callable[[Any], bool]:
    return lambda self: hasattr(getattr(self, "estimator_", self.estimator), method)


def _delegate(method: str) -> Any:
    """Make a method that applies the fused learner's own to any kind of input."""

    def call(self: "DistributedRobust", X: Any) -> Any:
        self._require_fit()
        return self._map_rows(Apply(self.estimator_, method, self._design), X)

    call.__name__ = method
    call.__doc__ = f"Return the fused learner's `{method}`; NaN or None for an incomplete row."
    return available_if(_learner_has(method))(call)


class DistributedRobust(MetaEstimatorMixin, TransformerMixin, QuorumEstimator):
    """Fit a learner on each shard, and take the geometric median of the estimates.

    This is Algorithm 1 of Feng, Xu and Mannor, *Distributed Robust Learning* (2014). Each shard
    has one vote, and the fit survives any minority of bad shards. It survives bad rows in most
    shards only as far as the learner itself does. Where the columns' units would hide a bad shard
    from a linear model's or a covariance's median, it is taken on standardised columns.

    Parameters
    ----------
    estimator : scikit-learn estimator
        Linear models, PCA and covariance estimators work as they are; any other needs
        `to_vector` and `from_vector`. It sees float64 arrays: the numeric columns, then a dummy
        for each level of a category but the first.
    to_vector : callable, optional
        ``to_vector(fitted)`` returns a fitted learner's parameters, in the same order and
        number on every shard.
    from_vector : callable, optional
        ``from_vector(blank, vector)`` returns a learner with those parameters. `blank` is an
        unfitted clone that has `n_features_in_` and, for a classifier, `classes_`.
    n_shards : int or "auto", default "auto"
        How many shards the rows are dealt to, when `fit` is given no `shards`.
    fusion : {"median", "mean"}, default "median"
        "mean" is plain divide-and-average, which one bad shard can ruin.
    engine : None, int, Executor or Dask client, default None
        Where the shards run. None uses a thread for each core.
    timeout : float, optional
        Seconds that a shard may take over a round.
    random_state : int, default 0
        Seeds the dealing of rows, and the learner unless it has a seed of its own.

    Attributes
    ----------
    estimator_ : estimator
        The fused learner. Its fitted attributes, such as `coef_`, are repeated on this object.
    terms_ : list of str
        The names of the columns that the learner sees.
    shards_ : DataFrame
        One row a shard, with the `distance` of its estimate from the fused one.
    outlier_mask_ : ndarray of shape (n_rows,)
        Rows far from the fused regression, subspace or covariance. Other learners flag none.
    """

    def __init__(
        self,
        estimator: Any,
        *,
        to_vector: Callable[[Any], ArrayLike] | None = None,
        from_vector: Callable[[Any, Floats], Any] | None = None,
        n_shards: int | str = "auto",
        fusion: str = "median",
        engine: Any = None,
        timeout: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.estimator = estimator
        self.to_vector = to_vector
        self.from_vector = from_vector
        self.n_shards = n_shards
        self.fusion = fusion
        self.engine = engine
        self.timeout = timeout
        self.random_state = random_state

    predict = _delegate("predict")
    predict_proba = _delegate("predict_proba")
    predict_log_proba = _delegate("predict_log_proba")
    decision_function = _delegate("decision_function")
    score_samples = _delegate("score_samples")
    mahalanobis = _delegate("mahalanobis")
    transform = _delegate("transform")

    def fit_transform(self, X: Any, y: Any = None, **fit_params: Any) -> Any:
        """Fit, then transform the same rows."""
        return self.fit(X, y, **fit_params).transform(X)

    @available_if(_learner_has("inverse_transform"))
    def inverse_transform(self, X: Any) -> Any:
        """Return the fused learner's `inverse_transform`."""
        self._require_fit()
        return self.estimator_.inverse_transform(X)

    @available_if(_learner_has("get_feature_names_out"))
    def get_feature_names_out(self, input_features: Any = None) -> Any:
        """Return the names of the columns that `transform` makes."""
        self._require_fit()
        return self.estimator_.get_feature_names_out(self.terms_)

    @available_if(_learner_has("score"))
    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return the fused learner's `score` on the complete rows, gathered in memory."""
        self._require_fit()
        design, n_targets = self._design, len(self.schema_.targets)
        if n_targets and y is None:
            raise ValueError("score needs y: the targets, or the name of their column.")
        y = y if n_targets else None
        table, weights = self._rows_to_score(design.rows_and_targets, X, y, sample_weight)
        rows, targets = np.hsplit(table, [len(self.terms_)])
        weighting = {} if sample_weight is None else {"sample_weight": weights}
        if design.classes is not None and targets.max() == len(design.classes):
            design = replace(design, classes=np.append(design.classes, _unlike(design.classes)))
        return float(self.estimator_.score(rows, design.target(targets), **weighting))

    @property
    def shards_(self) -> pd.DataFrame:
        """One row a shard: size, outliers, status, and its estimate's distance from the fused."""
        return super().shards_.assign(distance=self._distances)

    @property
    def _targets(self) -> TargetKind:  # type: ignore[override]
        if is_classifier(self.estimator):
            return "labels"
        tags = get_tags(self.estimator).target_tags
        if is_regressor(self.estimator):
            return "numbers" if tags.multi_output else "number"
        y = inspect.signature(self.estimator.fit).parameters.get("y")
        return "numbers" if tags.required or (y and y.default is y.empty) else "none"

    def _check_parameters(self) -> None:
        super()._check_parameters()
        is_estimator = all(hasattr(self.estimator, name) for name in ("fit", "__sklearn_tags__"))
        self._require(
            "estimator",
            is_estimator and not isinstance(self.estimator, type),
            "an instance of a scikit-learn estimator, such as HuberRegressor()",
        )
        self._family()

    def _family(self) -> families.Family:
        if self.to_vector is None and self.from_vector is None:
            return _family_of(self.estimator)
        if not (callable(self.to_vector) and callable(self.from_vector)):
            raise ValueError("to_vector and from_vector must be functions, and come as a pair.")
        return families.Custom(self.to_vector, self.from_vector)

    def _model(self, schema: Schema, layout: Layout, n_shards: int, seed: int) -> LearnerModel:
        learner = clone(self.estimator)
        unseeded = [
            name
            for name, value in learner.get_params().items()
            if name.rpartition("__")[2] == "random_state" and value is None
        ]
        learner.set_params(**dict.fromkeys(unseeded, seed))
        classes = _classes(schema) if is_classifier(learner) else None
        design = Design(layout.n_levels, classes, get_tags(learner).target_tags.single_output)
        setting = Setting(self._family(), design, layout)
        return LearnerModel(learner, setting, _terms(schema), self.fusion, n_shards, seed)

    def _adopt(self, fit: LearnerFit) -> None:
        for name, value in vars(fit.learner).items():
            if name.endswith("_") and not name.startswith("_") and name not in vars(self):
                setattr(self, name, value)
        self.estimator_ = fit.learner
        shares = tuple(np.divide(c.counts, sum(c.counts)) for c in self.schema_.categories)
        self._design, self._distances = replace(fit.design, shares=shares), fit.distances
        self.schema_ = replace(self.schema_, averages_unseen=True)
        if fit.design.classes is not None:
            self.classes_ = fit.design.classes
        self.terms_ = _terms(self.schema_)

    def __sklearn_tags__(self) -> Any:
        tags, inner = super().__sklearn_tags__(), deepcopy(get_tags(self.estimator))
        for name in ("estimator_type", "target_tags", "regressor_tags", "classifier_tags"):
            setattr(tags, name, getattr(inner, name))
        if inner.classifier_tags:
            tags.classifier_tags.multi_label = tags.target_tags.multi_output = False
        tags.transformer_tags = inner.transformer_tags
        if inner.transformer_tags:
            tags.transformer_tags.preserves_dtype = ["float64"]
        return tags


# For `set_output`, scikit-learn wraps these two in plain functions, which every learner would have.
for _method in ("transform", "fit_transform"):
    _wrapped = vars(DistributedRobust)[_method]
    setattr(DistributedRobust, _method, available_if(_learner_has("transform"))(_wrapped))


def _family_of(learner: Any) -> families.Family:
    """Recognise a learner by its class, so that one which cannot be fused is never fitted."""
    if isinstance(learner, PCA | IncrementalPCA | TruncatedSVD | TrimmedPCA):
        return families.Subspace()
    if isinstance(learner, EmpiricalCovariance):
        return families.Covariance()
    if _is_linear(learner):
        return families.Linear()
    if isinstance(learner, RANSACRegressor) and (
        learner.estimator is None or _is_linear(learner.estimator)
    ):
        return families.Consensus()
    name = type(learner).__name__
    if isinstance(learner, QuorumEstimator):
        remedy = f"It runs on shards by itself: {name}(refine=False) is Algorithm 1 around it."
    elif isinstance(learner, Pipeline):
        remedy = "Make DistributedRobust the pipeline's last step instead."
    else:
        remedy = (
            "Linear models, PCA and covariance estimators work as they are. If its parameters "
            "mean the same on every shard (a forest's do not), pass to_vector and from_vector."
        )
    raise ValueError(f"{name} cannot be fused, since it has no known parameter vector. {remedy}")


def _is_linear(learner: Any) -> bool:
    # The common base of the linear models is private, so go by where their ancestors live.
    homes = [ancestor.__module__ for ancestor in type(learner).__mro__]
    from_sklearn = any(home.startswith("sklearn.linear_model") for home in homes)
    is_wrapper = isinstance(learner, RANSACRegressor)
    return (from_sklearn and not is_wrapper) or isinstance(learner, TrimmedRegression)


def _terms(schema: Schema) -> list[str]:
    dummies = [f"{c.name}_{level}" for c in schema.categories for level in c.levels[1:]]
    return [str(column.name) for column in schema.numbers] + dummies


def _classes(schema: Schema) -> NDArray[Any]:
    if len(schema.targets) != 1:
        raise ValueError(f"y has {len(schema.targets)} columns. Fit one classifier for each.")
    classes = np.array(schema.targets[0].levels)
    check_classification_targets(classes.repeat(2))  # lone labels would draw a warning
    return classes


def _unlike(classes: NDArray[Any]) -> Any:
    """Return a label of the same type that is none of these, which are sorted."""
    return classes[-1] + ("?" if isinstance(classes[-1], str) else 1)
