"""The two learning problems, and the methods that are compared on them."""

from itertools import pairwise

import numpy as np
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression

import quorumfit as qf
from quorumfit import datasets

N_ROWS, N_SHARDS = 40_000, 20
SEEDS = range(3)

CENTRAL = "centralised robust"
AVERAGE = "divide and average"
PERMUTED = "permute, then average"
MEDIAN = "Algorithm 1"
TRIMMED = "Algorithm 1, trimmed learner"
ONLINE = "online"
DEFAULT = "our default"
METHODS = (CENTRAL, AVERAGE, PERMUTED, MEDIAN, TRIMMED, ONLINE, DEFAULT)

_SETTINGS = {
    CENTRAL: {"n_shards": 1},
    AVERAGE: {"fusion": "mean", "refine": False},
    PERMUTED: {"fusion": "mean", "refine": False},
    MEDIAN: {"refine": False},
    DEFAULT: {},
}


class Problem:
    """What the experiments need of a learning problem."""

    def fit(self, method, case, shards=None, **options):
        """Fit by one of the methods. `shards` overrides where the method would put the rows."""
        if shards is None:
            shards = machines(method, case)
        if method == ONLINE:
            model = self.robust()
            for start, stop in pairwise([0, *np.bincount(shards).cumsum()]):
                model.partial_fit(*rows_of(case, slice(start, stop)))
            return model
        if method == TRIMMED:
            model = qf.DistributedRobust(self.trimmed(typical_share(case)), **options)
        else:
            model = self.robust(**_SETTINGS[method], **options)
        return model.fit(case.X, case.y, shards=shards)

    def error(self, model, case):
        return self.distance(self.parameters(model), case)

    def oracle_error(self, case):
        """The error of the plain method, given the truly clean rows."""
        return self.error(self.plain().fit(*rows_of(case, ~case.outlier)), case)


class Regression(Problem):
    name, usual_kind, n_features = "Regression", "leverage", 10

    def make(self, n=N_ROWS, k=N_SHARDS, kind=usual_kind, **options):
        return datasets.regression(n, self.n_features, k, kind=kind, **options)

    def robust(self, **options):
        return qf.RobustRegression(**options)

    def trimmed(self, share):
        return qf.TrimmedRegression(share)

    def plain(self):
        return LinearRegression()

    def parameters(self, model):
        return np.r_[model.intercept_, model.coef_]

    def distance(self, parameters, case):
        return datasets.relative_error(parameters, np.r_[0, case.truth])

    def spoil(self, case, rows):
        """Make these rows follow a rival model, far from the truth."""
        case.y[rows] += 1e4 * case.X[rows, 0]


class Subspace(Problem):
    name, usual_kind, n_features, rank = "PCA", "subspace", 20, 3

    def make(self, n=N_ROWS, k=N_SHARDS, kind=usual_kind, **options):
        return datasets.pca(n, self.n_features, self.rank, k, kind=kind, **options)

    def robust(self, **options):
        return qf.RobustPCA(self.rank, **options)

    def trimmed(self, share):
        return qf.TrimmedPCA(self.rank, share)

    def plain(self):
        return PCA(self.rank)

    def parameters(self, model):
        return (model.components_.T @ model.components_).ravel()

    def distance(self, parameters, case):
        axes = np.linalg.eigh(parameters.reshape(case.truth.shape))[1][:, -self.rank :]
        return datasets.relative_error(axes @ axes.T, case.truth)

    def spoil(self, case, rows):
        """Turn these rows by 45 degrees, the angle that tilts an average of projectors most."""
        axes = np.linalg.eigh(case.truth)[1]
        turn = np.eye(self.n_features)
        ends = np.r_[: self.rank, -self.rank : 0]
        turn[np.ix_(ends, ends)] = np.kron([[1, -1], [1, 1]], np.eye(self.rank)) / np.sqrt(2)
        case.X[rows] = case.X[rows] @ axes @ turn @ axes.T


REGRESSION, SUBSPACE = Regression(), Subspace()
PROBLEMS = (REGRESSION, SUBSPACE)


def machines(method, case):
    """Return the machine on which the method keeps each row."""
    if method == CENTRAL:
        return None
    return np.random.default_rng(0).permutation(case.shard) if method == PERMUTED else case.shard


def rows_of(case, rows):
    return case.X[rows], None if case.y is None else case.y[rows]


def typical_share(case):
    """The trimmed learners must be told how much to trim: the share in the median shard."""
    shares = np.bincount(case.shard, case.outlier) / np.bincount(case.shard)
    return min(float(np.median(shares)), 0.5)


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


def figures(values):
    """Format error ratios for a table."""
    return [f"{value:,.2f}" if value < 10 else f"{value:,.0f}" for value in values]
