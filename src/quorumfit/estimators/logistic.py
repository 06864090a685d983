"""`RobustLogisticRegression`."""

import warnings
from collections.abc import Mapping
from operator import attrgetter
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import ClassifierMixin
from sklearn.exceptions import DataConversionWarning

from quorumfit.contracts import Block, TooFewRows
from quorumfit.data.encoding import check_weights, learn
from quorumfit.data.frames import to_pandas, with_names
from quorumfit.data.memory import formula_features
from quorumfit.data.pieces import applied
from quorumfit.data.schema import Column, Schema
from quorumfit.estimators.coefficients import term_names
from quorumfit.estimators.linear import LinearEstimator
from quorumfit.estimators.streaming import Batch
from quorumfit.models.glm.fit import GlmFit
from quorumfit.models.glm.labels import Classifier
from quorumfit.models.glm.multinomial import label_family
from quorumfit.models.glm.problem import Settings

#: Each shard sends a matrix with a row and a column for each coefficient of a target.
MAX_CLASSES, MAX_COEFFICIENTS = 100, 5_000


class RobustLogisticRegression(ClassifierMixin, LinearEstimator):
    """Logistic regression for labels of which some are wrong, from sources of which some are bad.

    Poisoned shards, and far-out rows whose labels do not follow them out, are set aside. Where
    the labels show it, the model allows for a share of them that were given at random. y may have
    two classes, more, or several columns of two values each (tags).

    Parameters
    ----------
    alpha : float or "auto", default="auto"
        The ridge penalty, 1 / C of scikit-learn's `LogisticRegression`. "auto" is a weak penalty
        on robustly scaled features, so it does not depend on their units.
    fit_intercept : bool, default=True
    formula : str, optional
        The target and the terms, as in "log(y) ~ bs(x, df=5) + a:b". Then `fit` needs no y.
    class_weight : dict or "balanced", optional
        The weight of each class. "balanced" gives all classes the same total.
    label_noise : "auto" or bool, default="auto"
        Whether to fit the chance that a label was given at random. "auto" does so only if a bend
        in the log odds would not explain the labels as well.
    max_outliers : float, default=0.5
        The largest share of a class's labels that may be wrong. Zero is the plain fit.
    site_effects, weight_kind, n_shards, fusion, refine, engine, timeout, random_state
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
    site_effects_ : Series, or a DataFrame with a column a logit
        With `site_effects`, what each site adds to the log odds.
    cutoff_ : float
        0.5: a row is flagged when one of its labels is more likely wrong than right.
    outlier_mask_, shards_, notes_, n_rows_, n_missing_, n_outliers_, n_rounds_, bytes_sent_
        As for `RobustRegression`.
    """

    _targets = "labels"
    _most_rows_held = 20_000

    def __init__(
        self,
        alpha: float | str = "auto",
        *,
        formula: str | None = None,
        fit_intercept: bool = True,
        class_weight: Any = None,
        label_noise: bool | str = "auto",
        max_outliers: float = 0.5,
        site_effects: bool = False,
        weight_kind: str = "frequency",
        n_shards: int | str = "auto",
        fusion: str = "median",
        refine: bool = True,
        engine: Any = None,
        timeout: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.alpha = alpha
        self.formula = formula
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.label_noise = label_noise
        self.max_outliers = max_outliers
        self.site_effects = site_effects
        self.weight_kind = weight_kind
        self.n_shards = n_shards
        self.fusion = fusion
        self.refine = refine
        self.engine = engine
        self.timeout = timeout
        self.random_state = random_state

    def partial_fit(  # type: ignore[override]
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Learn from one more batch, as `RobustRegression.partial_fit` does.

        Give all the `classes` with the first batch, unless it holds each of them. A batch is held
        until later ones have given each class ten rows a feature, up to 20,000 rows in all.
        """
        if classes is not None and not hasattr(self, "schema_"):
            self._declared = list(np.unique(classes))
        return super().partial_fit(X, y, sample_weight)

    def _expected_classes(self, n_targets: int) -> list[Any]:
        if hasattr(self, "schema_"):
            return [target.levels for target in self.schema_.targets]
        return [getattr(self, "_declared", ()) if n_targets == 1 else ()] * n_targets

    def _fit_batch(self, rows: Batch) -> Self:
        """Give each class that the batch lacks a row without weight, so all fits have one shape."""
        table, y, weights = rows
        if y is None or self._computes_labels():
            return super()._fit_batch(rows)
        labels, n_rows = pd.DataFrame(to_pandas(y)), len(table)
        absent = self._absent_classes(labels)
        if not (n_added := max(map(len, absent))):
            return super()._fit_batch(rows)
        # Copies of an incomplete row would be counted as missing, and its stray words named twice.
        with warnings.catch_warnings(action="ignore", category=DataConversionWarning):
            schema, block, _ = learn(self._features_in(table), labels, None, "labels")
        first = np.argmax(applied(_is_complete, schema, block))
        copies = np.append(np.arange(n_rows), np.full(n_added, first))
        labels = labels.iloc[copies].astype(object)
        for at, lacking in enumerate(absent):
            labels.iloc[n_rows : n_rows + len(lacking), at] = lacking
        given: Any = check_weights(1 if weights is None else weights, n_rows)
        y, weights = labels.infer_objects().squeeze(axis=1), np.append(given, np.zeros(n_added))
        by_position: Any = getattr(table, "iloc", table)
        batch = super()._fit_batch((by_position[copies], y, weights))
        batch.n_rows_ -= n_added
        return batch

    def _computes_labels(self) -> bool:
        """Say whether a formula makes the classes by a comparison, and so always has both."""
        return self.formula is not None and self._request("y", None, None).targets != "labels"

    def _features_in(self, table: Any) -> Any:
        """Leave out the columns that a formula does not use, which may be anything."""
        formula = self.formula and self._request("y", None, None).formula
        if not formula:
            return table
        table = with_names(table)
        return formula_features(formula, table, table.columns.tolist())[1]

    def _absent_classes(self, labels: pd.DataFrame) -> list[list[Any]]:
        """Return, for each target, the model's classes that a batch lacks."""
        absent, expected = [], self._expected_classes(labels.shape[1])
        for (_, column), known in zip(labels.items(), expected, strict=False):
            seen = column.dropna().unique().tolist()
            if unknown := [label for label in seen if len(known) and label not in known]:
                raise ValueError(
                    f"This batch has the classes {unknown[:5]}, which the model lacks. Pass them "
                    "all as classes= with the first batch."
                )
            if max(len(seen), len(known)) < 2:
                raise TooFewRows("The batch has only one class.")
            absent.append([label for label in known if label not in seen])
        return absent

    def _is_small(self, rows: Batch) -> bool:
        """A fit to few rows of a class is biased, and pooling many such fits does not mend that."""
        table, labels = rows[0], pd.DataFrame(to_pandas(rows[1]))
        if self._computes_labels():
            labels = pd.DataFrame(self._map_rows(attrgetter("targets"), *rows[:2]))
        pairs = zip(labels.items(), self._classified, strict=True)
        fewest = min((own == level).sum() for (_, own), t in pairs for level in t.levels)
        return fewest < self._enough_rows(rows) and len(table) < self._most_rows_held

    def decision_function(self, X: Any, shards: Any = None) -> Any:
        """Return the log odds of the second of two classes, or else a column a class or tag."""
        return self._map_rows(self._classifier().decisions, X, shards=shards)

    def predict_proba(self, X: Any, shards: Any = None) -> Any:
        """Return the chance of each true class, or of each tag; NaN for an incomplete row."""
        return self._map_rows(self._classifier().chances, X, shards=shards)

    def predict_log_proba(self, X: Any, shards: Any = None) -> Any:
        """Return the logarithm of `predict_proba`."""
        with np.errstate(divide="ignore"):
            return np.log(self.predict_proba(X, shards))

    def predict(self, X: Any, shards: Any = None) -> Any:
        """Return each row's likeliest class or tags; a missing value for an incomplete row."""
        return self._map_rows(self._classifier().labels, X, shards=shards)

    def score(self, X: Any, y: Any = None, sample_weight: Any = None, shards: Any = None) -> float:
        """Return the share of the complete rows whose labels are all predicted.

        A class that the fit never saw counts as a miss.
        """
        hits, weights = self._rows_to_score(
            self._classifier().hits, X, y, sample_weight, shards=shards
        )
        return float(np.average(hits[:, 0], weights=weights))

    def _title(self) -> str:
        return f"Robust classification of {', '.join(str(t.name) for t in self._classified)}"

    def _facts(self) -> dict[str, str]:
        facts = {"Label noise": f"{self.label_noise_.mean():.1%}"}
        if len(self._fit.predictors) == 1:
            facts["Log odds of"] = f"{self.classes_[1]} against {self.classes_[0]}"
        return facts

    @property
    def _classified(self) -> tuple[Column, ...]:
        return self.schema_.design.targets

    @property
    def _has_tags(self) -> bool:
        return len(self._classified) > 1

    def _predictor_names(self) -> list[Any]:
        if len(self._fit.predictors) == 1:
            return super()._predictor_names()
        return [t.name for t in self._classified] if self._has_tags else list(self.classes_)

    def _classifier(self) -> Classifier:
        self._require_fit()
        classes = np.array([_classes(target) for target in self._classified])
        return Classifier(self._fit, classes)

    def _settings(self, schema: Schema) -> Settings:
        is_auto = isinstance(self.alpha, str) and self.alpha == "auto"
        wanted = '"auto" or a number that is not negative'
        self._require("alpha", is_auto or self._has_penalty(), wanted)
        noise = self.label_noise
        self._require("label_noise", noise in ("auto", True, False), '"auto", True or False')
        targets = schema.design.targets
        for target in targets:
            _check_classes(target, len(targets), len(term_names(schema)))
        return Settings(
            family=label_family(len(targets[0].levels)),
            n_targets=len(targets),
            alpha=None if is_auto else float(self.alpha),
            label_noise=bool(self.max_outliers) and ("auto" if noise == "auto" else bool(noise)),
            class_weights=self._class_weights(schema.design),
            **self._common_settings(schema),
        )

    def _class_weights(self, schema: Schema) -> Any:
        given = self.class_weight or {}
        if given == "balanced":
            return given
        classes = {level for target in schema.targets for level in target.levels}
        is_valid = isinstance(given, Mapping) and all(0 <= w < np.inf for w in given.values())
        # As in scikit-learn, a fold may lack a class so long as the others all have a weight.
        is_valid = is_valid and (set(given) <= classes or classes <= set(given))
        wanted = f'None, "balanced", or weights for some of the classes {sorted(classes, key=str)}'
        self._require("class_weight", is_valid, wanted)
        return np.array([[given.get(c, 1.0) for c in t.levels] for t in schema.targets], float)

    def _adopt(self, fit: GlmFit) -> None:
        super()._adopt(fit)
        targets = self._classified
        self.classes_ = np.arange(len(targets)) if self._has_tags else _classes(targets[0])
        none = np.zeros(len(targets[0].levels))
        noise = np.array([one.extras if len(one.extras) else none for one in fit.estimates])
        self.label_noise_ = noise if self._has_tags else noise[0]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags


def _is_complete(block: Block) -> Any:
    is_finite = np.isfinite(np.hstack([block.numbers, block.targets])).all(axis=1)
    return is_finite & (block.codes >= 0).all(axis=1)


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
