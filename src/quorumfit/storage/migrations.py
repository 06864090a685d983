"""Restates the description of a model from an earlier version of the format in the present one."""

from typing import Any


def migrated(header: Any, version: int) -> Any:
    """Apply each later version's change, in order."""
    for change in _CHANGES[version - 1 :]:
        change(header)
    return header


def _add_bunches_and_shard_fits(header: Any) -> None:
    """Version 2: a classifier's guard knows bunches and wild cells, and shards' fits are kept."""
    if header["kind"] == "logistic":
        fit = header["fit"]
        logits, estimate = fit["logits"], {**fit["estimate"]}
        (n_terms,) = logits[0]["theta"]["shape"]
        guard = {"limit": estimate.pop("limit"), "cell_limit": "inf", "bunches": _no_rows(n_terms)}
        guard["has_orphans"] = False
        fit.update(
            estimate={**estimate, "guard": guard}, shard_thetas=_no_rows(len(logits), n_terms)
        )


def _no_rows(*shape: int) -> dict[str, Any]:
    """Describe an empty array, which takes none of the file's bytes."""
    return {"dtype": "float64", "shape": [0, *shape], "order": "C"}


_CHANGES = (_add_bunches_and_shard_fits,)
