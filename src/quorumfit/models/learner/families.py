"""For each kind of learner: what its parameters are, how they fuse, and how they are put back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike
from scipy.linalg import pinvh
from sklearn.base import clone, is_regressor
from sklearn.linear_model import LinearRegression

from quorumfit.contracts import Floats
from quorumfit.models.screens import require, require_finite, require_gram
from quorumfit.numerics.fusion import fuse_arrays, fuse_subspaces

#: A learner's parameters, in its family's order. One that the learner lacks is empty.
Parts: TypeAlias = tuple[Floats, ...]


class Family:
    """Learners whose named attributes, end to end, make one vector."""

    attributes: tuple[str, ...] = ()

    def read(self, fitted: Any) -> Parts:
        return tuple(_floats(getattr(fitted, name, ())) for name in self.attributes)

    def helpers(self, fitted: Any) -> dict[str, Any]:
        """Return the private objects that a learner makes in `fit` and needs in `predict`."""
        return {
            name: value
            for name, value in vars(fitted).items()
            if name.startswith("_") and not isinstance(value, np.ndarray)
        }

    def screen(self, parts: Parts, n_features: int) -> None:
        require(len(parts) == len(self.attributes) and parts[0].size, "it has no parameters")
        for part in parts:
            require_finite(part, part.shape, "estimate")

    def fuse(self, estimates: Sequence[Parts], fusion: str) -> tuple[Parts, Floats]:
        """Return the fused parameters, and each estimate's distance from them."""
        fused, distances = fuse_arrays([flatten(parts) for parts in estimates], fusion)
        return unflatten(fused, estimates[0]), distances

    def standardized(self, parts: Parts, center: Floats, scale: Floats) -> Parts:
        """Restate parameters for features of this centre and scale, where units are arbitrary."""
        return ()

    def write(self, blank: Any, parts: Parts, helpers: dict[str, Any]) -> Any:
        """Make an unfitted learner into one with these parameters."""
        vars(blank).update(helpers)
        for name, part in zip(self.attributes, parts, strict=True):
            if part.size:
                setattr(blank, name, part[()])
        return blank

    def misfit(self, fitted: Any, X: Floats, y: Any) -> Floats | None:
        """Return each row's squared distance from the model, where that has a meaning."""
        if not is_regressor(fitted):
            return None
        residuals = y.reshape(len(X), -1) - fitted.predict(X).reshape(len(X), -1)
        return np.square(residuals).sum(axis=1)


class Linear(Family):
    """Coefficients and intercept are fused together, as one vector."""

    attributes = ("coef_", "intercept_", "offset_")

    def screen(self, parts: Parts, n_features: int) -> None:
        super().screen(parts, n_features)
        require(parts[0].shape[-1] == n_features, "its estimate has the wrong shape")
        n_outputs = parts[0].size // n_features
        require(parts[1].size in (0, 1, n_outputs), "its intercept has the wrong shape")

    def standardized(self, parts: Parts, center: Floats, scale: Floats) -> Parts:
        slopes, intercept, offset = parts
        at_center = np.ravel(slopes @ center) + (intercept.ravel() if intercept.size else 0)
        return slopes * scale, at_center, offset


class Consensus(Linear):
    """RANSAC, whose parameters are those of the linear model inside it."""

    def read(self, fitted: Any) -> Parts:
        return super().read(fitted.estimator_)

    def helpers(self, fitted: Any) -> dict[str, Any]:
        return super().helpers(fitted.estimator_)

    def write(self, blank: Any, parts: Parts, helpers: dict[str, Any]) -> Any:
        inner = LinearRegression() if blank.estimator is None else clone(blank.estimator)
        blank.estimator_ = super().write(inner, parts, helpers)
        return blank


class Covariance(Family):
    """The matrix and the location are fused apart, since their units differ."""

    attributes = ("covariance_", "location_", "offset_")

    def read(self, fitted: Any) -> Parts:
        covariance, *others = super().read(fitted)
        return _symmetric(covariance), *others

    def screen(self, parts: Parts, n_features: int) -> None:
        super().screen(parts, n_features)
        require_gram(parts[0], n_features, "covariance")
        require_finite(parts[1], (n_features,), "location")

    def fuse(self, estimates: Sequence[Parts], fusion: str) -> tuple[Parts, Floats]:
        (covariance, distances), *others = _fuse_apart(estimates, fusion)
        return (_symmetric(covariance), *(part for part, _ in others)), distances

    def standardized(self, parts: Parts, center: Floats, scale: Floats) -> Parts:
        return parts[0] / scale / scale[:, None], (parts[1] - center) / scale

    def write(self, blank: Any, parts: Parts, helpers: dict[str, Any]) -> Any:
        blank.precision_ = pinvh(parts[0]) if blank.store_precision else None
        return super().write(blank, parts, helpers)

    def misfit(self, fitted: Any, X: Floats, y: Any) -> Floats:
        offsets = X - fitted.location_
        return np.abs(np.einsum("ij,ij->i", offsets @ fitted.get_precision(), offsets))


class Subspace(Family):
    """Components are fused as projectors, which have no signs or order to disagree on."""

    attributes = (
        "components_",
        "explained_variance_",
        "explained_variance_ratio_",
        "mean_",
        "noise_variance_",
    )

    def screen(self, parts: Parts, n_features: int) -> None:
        super().screen(parts, n_features)
        axes, variances, shares, mean, _ = parts
        require_finite(axes, (len(variances), n_features), "basis")
        require(shares.shape in ((0,), variances.shape), "its variances have the wrong shape")
        require(mean.shape in ((0,), (n_features,)), "its mean has the wrong shape")
        require((variances >= 0).all(), "it has a negative variance")
        is_basis = np.abs(axes).max() < 2 and np.allclose(axes @ axes.T, np.eye(len(axes)), 0, 1e-5)
        require(is_basis, "its components are not orthonormal")

    def fuse(self, estimates: Sequence[Parts], fusion: str) -> tuple[Parts, Floats]:
        bases, variances = (np.array([parts[i] for parts in estimates]) for i in (0, 1))
        axes, distances = fuse_subspaces(bases, fusion)
        # A projector has no preferred axes: take those of the shards' covariances within it.
        loadings = axes @ bases.transpose(0, 2, 1)
        within, _ = fuse_arrays(loadings * variances[:, None] @ loadings.transpose(0, 2, 1), fusion)
        values, turn = np.linalg.eigh(within)
        axes, values = turn.T[::-1] @ axes, values[::-1].clip(0)
        axes *= np.sign(np.take_along_axis(axes, np.abs(axes).argmax(axis=1)[:, None], axis=1))
        shares, mean, noise = (part for part, _ in _fuse_apart([e[2:] for e in estimates], fusion))
        if shares.size and values.any():
            shares = values * (shares.sum() / values.sum())
        return (axes, values, shares, mean, noise), distances

    def write(self, blank: Any, parts: Parts, helpers: dict[str, Any]) -> Any:
        blank.n_components_ = len(parts[0])
        return super().write(blank, parts, helpers)

    def misfit(self, fitted: Any, X: Floats, y: Any) -> Floats:
        offsets, axes = X - getattr(fitted, "mean_", 0), fitted.components_
        return np.square(offsets - offsets @ axes.T @ axes).sum(axis=1)


@dataclass(frozen=True)
class Custom(Family):
    """Any learner, through the user's pair of functions. Only the vector leaves a shard."""

    to_vector: Callable[[Any], ArrayLike]
    from_vector: Callable[[Any, Floats], Any]
    attributes = ("vector",)

    def read(self, fitted: Any) -> Parts:
        return (_floats(self.to_vector(fitted)).ravel(),)

    def helpers(self, fitted: Any) -> dict[str, Any]:
        return {}

    def write(self, blank: Any, parts: Parts, helpers: dict[str, Any]) -> Any:
        fused = self.from_vector(blank, parts[0].copy())
        return blank if fused is None else fused


def flatten(parts: Parts) -> Floats:
    return np.concatenate([part.ravel() for part in parts])


def unflatten(vector: Floats, like: Parts) -> Parts:
    pieces = np.split(vector, np.cumsum([part.size for part in like])[:-1])
    return tuple(piece.reshape(part.shape) for piece, part in zip(pieces, like, strict=True))


def _fuse_apart(estimates: Sequence[Parts], fusion: str) -> list[tuple[Floats, Floats]]:
    return [fuse_arrays(arrays, fusion) for arrays in zip(*estimates, strict=True)]


def _floats(values: ArrayLike) -> Floats:
    return np.array(values, dtype=np.float64)


def _symmetric(matrix: Floats) -> Floats:
    return matrix / 2 + matrix.T / 2
