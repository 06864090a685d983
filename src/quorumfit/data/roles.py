"""The target, the weights and the shards may each be given as the name of a column of X."""

from typing import Any


def values_of(role: Any, table: Any) -> Any:
    """Return the column of a DataFrame that `role` names, or `role` itself if it is no name."""
    if not isinstance(role, str):
        return role
    if not hasattr(table, "columns"):
        raise ValueError(f"X has no column names, so {role!r} names nothing. Pass the values.")
    if role not in table.columns:
        raise ValueError(f"X has no column {role!r}. It has {list(table.columns)[:20]}.")
    return table[role]
