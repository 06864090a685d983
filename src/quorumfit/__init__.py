"""Fit models to big, dirty, scattered data, though rows are corrupt and machines fail."""

from importlib import import_module
from typing import Any

# Public names load on first use, so that `quorumfit --help` imports nothing heavy.
_HOMES = {
    "geometric_median": "numerics.median",
    "QuorumError": "contracts",
    "QuorumWarning": "contracts",
    "RobustRegression": "estimators.regression",
    "RobustGLM": "estimators.glm",
    "RobustPCA": "estimators.pca",
    "RobustCovariance": "estimators.covariance",
    "RobustLogisticRegression": "estimators.logistic",
    "CellCleaner": "estimators.cells",
    "DistributedRobust": "estimators.distributed",
    "TrimmedPCA": "estimators.trimmed",
    "TrimmedRegression": "estimators.trimmed",
    "Files": "data.files",
    "save": "storage",
    "load": "storage",
}
_MODULES = ("datasets", "plots", "report", "theory")

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    if name in _MODULES:
        return import_module(f"{__name__}.{name}")
    if name == "__version__":
        return import_module("importlib.metadata").version(__name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*_HOMES, *_MODULES]
