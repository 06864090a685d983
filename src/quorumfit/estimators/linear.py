"""What the estimators of the generalised linear model share."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from quorumfit.contracts import Block, Layout, Outcome, TooFewRows
from quorumfit.data.bundles import bundling
from quorumfit.data.encoding import Request, as_role, layout_of
from quorumfit.data.formula.binding import Formula
from quorumfit.data.frames import as_table, names_in, take_named
from quorumfit.data.names import fold_name
from quorumfit.data.schema import Column, Schema
from quorumfit.data.source import Source, is_files
from quorumfit.estimators.coefficients import (
    shown_terms,
    term_names,
    term_positions,
)
from quorumfit.estimators.formula import expand, expansion_of
from quorumfit.estimators.inference import Inference, WaldTest
from quorumfit.estimators.streaming import ROWS_A_FEATURE, Batch, StreamingEstimator
from quorumfit.estimators.summary import Summary, row_facts
from quorumfit.estimators.warning import warn
from quorumfit.models.glm.findings import degeneracies
from quorumfit.models.glm.fit import GlmFit
from quorumfit.models.glm.model import GlmModel
from quorumfit.models.glm.pool import Pool
from quorumfit.models.glm.pooling import GlmPooling
from quorumfit.models.glm.problem import Settings
from quorumfit.models.sampling import MOST_COPIES
from quorumfit.rounds.quorum import Quorum

_MANY_INCOMPLETE = 0.2  # of the rows


class LinearEstimator(StreamingEstimator):
    """A subclass supplies the family, through `_settings`, and its own predictions."""

    alpha: Any
    fit_intercept: bool
    max_outliers: float
    refine: bool
    site_effects: bool
    weight_kind: str
    formula: str | None
    _fit: GlmFit
    #: That of another fit, whose formula, knots and order of levels this one is to keep.
    _earlier: Schema | None = None

    def _settings(self, schema: Schema) -> Settings:
        raise NotImplementedError

    def _title(self) -> str:
        raise NotImplementedError

    def _facts(self) -> dict[str, str]:
        raise NotImplementedError

    def summary(self, level: float = 0.95, clustered: bool = False) -> Summary:
        """Return the coefficients with standard errors, p-values and confidence limits.

        The errors are sandwich estimates, which allow for unequal variances. With `clustered`
        they also allow for shards that differ as wholes, and need a good number of shards. Each
        factor is also tested as a whole. With several logits, terms are prefixed by their class.
        """
        inference = self._inference(clustered)
        facts, table = row_facts(self) | self._facts(), inference.table(level)
        if expansion := expansion_of(self.schema_):
            facts = {"Formula": expansion.formula.text, **facts}
        if self.schema_.site:
            effects = self._fit.site_effects[:, :-1]
            facts["Site effects"] = f"from {effects.min():.3g} to {effects.max():.3g}"
        facts["Intervals"] = f"{100 * level:g}%" + (", clustered by shard" if clustered else "")
        tests = inference.factor_tests()
        facts |= {f"Test of {name}": test.in_words() for name, test in tests.items()}
        frame = pd.DataFrame(
            list(tests.values()), pd.Index(list(tests), name="term"), list(WaldTest._fields)
        )
        return Summary(self._title(), facts, table, self.notes_, frame)

    def cov_params(self, clustered: bool = False) -> pd.DataFrame:
        """Return the covariance of the estimates, labelled as in `summary`."""
        inference = self._inference(clustered)
        names = inference.names
        return pd.DataFrame(inference.covariance, names, names)

    def wald_test(self, terms: Any, value: Any = 0.0, clustered: bool = False) -> WaldTest:
        """Test whether some coefficients, or combinations of them, are all zero.

        Parameters
        ----------
        terms : str, list of str, array of shape (n_contrasts, n_coefficients), dict or DataFrame
            Names of terms, such as a factor, or of single coefficients. Or else contrasts, in the
            order of `cov_params` with or without the intercept, or labelled by coefficient.
        value : float or array, default=0
            What to test against, in place of zero.
        clustered : bool, default=False
            As for `summary`.

        Returns
        -------
        WaldTest
            The F `statistic`, its `df` and `dof`, and the `p_value`.
        """
        return self._inference(clustered).test(terms, value)

    def _inference(self, clustered: bool) -> Inference:
        self._require_fit()
        return Inference(self.schema_, self._fit, self._predictor_names(), bool(clustered))

    def outlier_scores(self, X: Any, y: Any = None, **beside: Any) -> Any:
        """Return one score a row, above `cutoff_` for an outlier; NaN for an incomplete row.

        For a regression it is the size of the residual, in scales of the noise at that fitted
        value. For a classifier it is the chance that the label, or the most doubtful tag, is
        wrong. A row that lies far out in its features, and does not count, is above the cutoff.

        It takes `shards` and `exposure` as `predict` does, and precisions as `sample_weight`.
        """
        self._require_fit()
        return self._map_rows(self._fit.outlier_scores, X, self._target_of(X, y), **beside)

    def _target_of(self, X: Any, y: Any) -> Any:
        """Return y or, if there is none, the names of the formula's own targets."""
        if y is not None or isinstance(X, Block):
            return y
        if not self.schema_.expansion:
            raise ValueError("Pass y: the targets, or the name of their column.")
        return as_role([column.name for column in self.schema_.targets])

    def flag_outliers(self, X: Any, y: Any = None, **beside: Any) -> Any:
        """Flag the rows whose score is above `cutoff_`. It takes what `outlier_scores` takes."""
        return self.outlier_scores(X, y, **beside) > self.cutoff_

    def conf_int(self, level: float = 0.95, clustered: bool = False) -> pd.DataFrame:
        """Return the `lower` and `upper` confidence limits of the intercept and coefficients."""
        return self._inference(clustered).table(level)[["lower", "upper"]]

    @property
    def site_effects_(self) -> Any:
        """Each site's level beyond the intercept: a Series, or with several logits a DataFrame."""
        self._require_fit()
        if self.schema_.site is None:
            raise AttributeError("Only a fit with site_effects=True has site_effects_.")
        effects, index = self._fit.site_effects[:, :-1].T, self.shards_.index
        table = pd.DataFrame(effects, index[: len(effects)], self._predictor_names()).reindex(
            index, fill_value=0.0
        )
        return table.squeeze(axis=1)

    def _predictor_names(self) -> list[Any]:
        return ["effect"]

    def _request(self, y: Any, sample_weight: Any, shards: Any) -> Request:
        request = super()._request(y, sample_weight, shards)
        self._require("site_effects", self.site_effects in (True, False), "True or False")
        kinds = ("frequency", "precision", "survey")
        self._require(
            "weight_kind", self.weight_kind in kinds, '"frequency", "precision" or "survey"'
        )
        for name in ("refine", "fit_intercept") if self.site_effects else ():
            self._require(name, getattr(self, name), "True when there are site effects")
        request = request._replace(bundling=bundling(self.refine, self.site_effects))
        if self.formula is None:
            return request
        self._require("formula", isinstance(self.formula, str), "None or text, as in 'y ~ a + b'")
        if known := self._earlier and expansion_of(self._earlier):
            return request.with_formula(known.formula)
        formula = Formula.read(self.formula, self._targets == "labels", bool(self.fit_intercept))
        keeps_intercept = formula.has_intercept or not self.site_effects
        self._require("formula", keeps_intercept, "one with an intercept, given site effects")
        return request.with_formula(formula)

    def _with_formula(
        self, schema: Schema, layout: Layout, source: Source, request: Request, quorum: Quorum
    ) -> tuple[Schema, Layout]:
        assert source.formula is not None
        names = source.formula.target_names
        if not names_in(request.y) and len(names) == len(schema.targets):
            pairs = zip(schema.targets, names, strict=True)
            schema = replace(schema, targets=tuple(replace(c, name=name) for c, name in pairs))
        schema = expand(schema, source, quorum, float(self.max_outliers), self._earlier)
        assert schema.expansion is not None
        return schema, schema.expansion.laid_out(layout)

    def _with_roles(
        self, schema: Schema, layout: Layout, source: Source, request: Request
    ) -> Schema:
        if not self.site_effects:
            return schema
        if layout.is_dealt:
            raise ValueError(
                "site_effects=True gives each shard its own level, but the rows name no shards. "
                "Pass shards=, with each row's site, or a file for each site."
            )
        labels = source.labels[: layout.bundles[-1] if layout.bundles else None]
        name = None if source.site_name is None else str(source.site_name)
        return replace(schema, site=Column(name, "category", tuple(labels)))

    def _map_rows(
        self, function: Callable[[Block], Any], X: Any, y: Any = None, **beside: Any
    ) -> Any:
        self._check_beside(X, y, **beside)
        return super()._map_rows(function, X, y, **beside)

    def _rows_to_score(
        self, function: Callable[[Block], Any], X: Any, y: Any, weights: Any, **beside: Any
    ) -> Any:
        y = self._target_of(X, y)
        self._check_beside(X, y, **beside)
        return super()._rows_to_score(function, X, y, weights, **beside)

    def _check_beside(self, X: Any, y: Any, shards: Any = None, sample_weight: Any = None) -> None:
        """Warn if a model of sites is not told them, which is more often a slip than a wish."""
        site = self.schema_.site
        if site is None or shards is not None or isinstance(X, Block) or is_files(X):
            return
        if site.name is None or site.name not in getattr(X, "columns", ()):
            message = "No sites were given, so each row has the typical site's level. Pass shards=."
            warn(message)

    def _report(
        self, labels: list[Any], quorum: Quorum, outcome: Outcome[Any], notes: list[str]
    ) -> None:
        counts = np.array([(one.n_rows, one.n_missing) for one in outcome.tallies.values()])
        is_much = counts[:, 1].sum() >= _MANY_INCOMPLETE * counts.sum()
        if is_much or ((counts[:, 0] == 0) & (counts[:, 1] > 0)).any():
            lost = "many rows" if is_much else "a whole shard"
            advice = (
                f"Gaps have cost {lost}. If they are in the features, fill them first: with "
                "CellCleaner in a Pipeline, or with quorumfit clean."
            )
            if self.formula is not None:
                advice += " What a formula cannot compute, such as the log of zero, is a gap too."
            outcome = replace(outcome, notes=[advice, *outcome.notes])
        super()._report(labels, quorum, outcome, notes)

    def _resume(self) -> Any:
        if self.site_effects:
            raise ValueError(
                "partial_fit cannot fit site effects, which need each site's rows together. Pass "
                "all the files to fit, or the site as a category column."
            )
        return super()._resume()

    def _model(self, schema: Schema, layout: Layout, n_shards: int, seed: int) -> GlmModel:
        return GlmModel(self._settings(schema), layout, term_names(schema), n_shards, seed)

    def _common_settings(self, schema: Schema) -> dict[str, Any]:
        return {
            "fit_intercept": self._has_intercept(schema),
            "max_outliers": float(self.max_outliers),
            "fusion": self.fusion,
            "refine": bool(self.refine),
            "site_effects": bool(self.site_effects),
            "weight_kind": self.weight_kind,
        }

    def _has_intercept(self, schema: Schema) -> bool:
        expansion = expansion_of(schema)
        return expansion.formula.has_intercept if expansion else bool(self.fit_intercept)

    def _has_penalty(self) -> bool:
        return isinstance(self.alpha, Real) and 0 <= float(self.alpha) < np.inf

    def _adopt_schema(self, schema: Schema) -> None:
        expansion = expansion_of(schema)
        if expansion and any(
            a is not b for a, b in zip(expansion.features, schema.features, strict=True)
        ):
            expansion = expansion.over(schema)
        super()._adopt_schema(replace(schema, averages_unseen=True, expansion=expansion))

    def _adopt(self, fit: GlmFit) -> None:
        """Set a row of each attribute for each predictor."""
        shown, names = shown_terms(self.schema_, fit.predictors[0]), term_names(self.schema_)
        coefficients = np.array([one.coefficients() for one in fit.predictors])
        errors = np.array([one.standard_errors() for one in fit.predictors])
        self.intercept_: Any = coefficients[:, 0]
        self.intercept_stderr_: Any = errors[:, 0]
        self.coef_, self.stderr_ = coefficients[:, shown], errors[:, shown]
        self.coef_names_ = np.array([names[term] for term in shown], dtype=object)
        self.estimable_ = fit.predictors[0].estimable[shown]
        counts = tuple(np.array(column.counts, float) for column in self.schema_.design.categories)
        self._fit, self.cutoff_ = replace(fit, level_rows=counts), fit.cutoff

    def _degeneracies(self) -> list[str]:
        return degeneracies(self._fit, term_names(self.schema_), self.n_rows_, self.n_outliers_)

    def _pooling(self, schema: Schema) -> GlmPooling:
        return GlmPooling(layout_of(schema))

    def _reduced(self) -> Pool:
        return Pool.of(self._fit)

    def _expanded(self, pooled: Pool, pooling: GlmPooling) -> GlmFit:
        return pooling.fit(pooled)

    def _widen(self, pooled: Pool, old: Schema, new: Schema) -> Pool:
        if old.categories == new.categories:
            return pooled
        return pooled.widened(
            term_positions(old, new), len(new.design.numbers), len(term_names(new))
        )

    def _for_batch(self) -> Self:
        """The first batch that is large enough to stay fixes a formula's knots."""
        batch = super()._for_batch()
        if self.formula is not None and self._resume().n_batches:
            batch._earlier = self.schema_
        return batch

    def _enough_rows(self, rows: Batch) -> int:
        if self.formula is None:
            return super()._enough_rows(rows)
        return ROWS_A_FEATURE * (len(self.schema_.design.features) + 1)

    def _aligned(self, X: Any, *roles: Any) -> Batch:
        if self.formula is None:
            return super()._aligned(X, *roles)
        request, table = self._request(roles[0], None, None), as_table(X)
        if not isinstance(table, pd.DataFrame):
            return super()._aligned(table, *roles)
        others, *values = take_named(table, request.y, *roles[1:])
        assert request.formula is not None
        # A weight or an exposure may be a feature too, but a dot does not stand for it.
        used = {fold_name(name) for node in request.formula.factors for name in node.names}
        kept = [name for name in table if name in others or fold_name(str(name)) in used]
        return table[kept], *values


class NumericEstimator(LinearEstimator):
    """A model of one number a row."""

    _targets = "number"

    def _common_settings(self, schema: Schema) -> dict[str, Any]:
        self._require("alpha", self._has_penalty(), "a number that is not negative")
        return super()._common_settings(schema) | {"alpha": float(self.alpha)}

    def _check_size(self, schema: Schema, layout: Layout, n_rows: int, is_weighted: bool) -> None:
        """The model counts the complete rows, but only after squaring the number of columns."""
        n_terms = bool(self._has_intercept(schema) or layout.n_levels) + layout.n_numbers
        n_terms += sum(n - 1 for n in layout.n_levels) - layout.derivation.n_unfitted
        if not self.alpha and n_rows * (MOST_COPIES if is_weighted else 1) < n_terms:
            raise TooFewRows(
                f"There are {n_terms:,} coefficients but fewer rows (n_samples={n_rows}), so no "
                "fit is determined. Use fewer features, or a ridge penalty: alpha > 0."
            )

    def _adopt(self, fit: GlmFit) -> None:
        super()._adopt(fit)
        self.intercept_, self.coef_ = float(self.intercept_[0]), self.coef_[0]
        self.intercept_stderr_, self.stderr_ = float(self.intercept_stderr_[0]), self.stderr_[0]
        self.r_squared_ = fit.r_squared
