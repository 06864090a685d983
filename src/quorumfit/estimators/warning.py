"""Warnings that point at the user's line, however deep the estimator's calls go."""

import traceback
import warnings
from inspect import currentframe

from quorumfit.contracts import QuorumWarning


def warn(message: str) -> None:
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(currentframe())
    )
    depth = next((at for at, name in enumerate(modules) if not name.startswith("quorumfit.")), 0)
    warnings.warn(message, QuorumWarning, stacklevel=depth + 1)
