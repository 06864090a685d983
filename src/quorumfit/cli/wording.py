"""The library's messages name Python's parameters. These name the command line's options."""

import re

#: What the command line calls things, where that is not the parameter's own name.
_GLOSSARY = {
    "max_outliers": "--max-outliers",
    "n_components": "--components",
    "sample_weight": "--weight",
    "scale=True": "--scale",
    "alpha > 0": "--alpha > 0",
    "clustered=True": "--clustered",
    "site_effects=True": "--site-effects",
    "fit_intercept": "--intercept",
    "with CellCleaner in a Pipeline, or ": "",
    "exposure=": "--exposure",
    "shards= to fit": "--shard-by",
    "shards=": "--shard-by",
    "n_features=": "",
    "Leave them out,": "Leave them out with --features,",
    "RobustRegression": "quorumfit regress",
    "RobustLogisticRegression": "quorumfit classify",
    "RobustPCA": "quorumfit pca",
    "RobustCovariance": "quorumfit covariance",
}
_TERMS = re.compile(
    r"""\b[a-z_]+=(?:\[[^\]]*\]|'[^']*'|"[^"]*"|\S*) \((?P<option>--[^()]*)\)"""  # spelt both ways
    r"|(?<!\w)'[^']*'(?!\w)"  # The user's own names are quoted, and must stay as they are.
    rf"|\b(?:{'|'.join(_GLOSSARY)})"
)


def in_options(message: str) -> str:
    """Rewrite a message for someone at the command line."""
    return _TERMS.sub(lambda term: term["option"] or _GLOSSARY.get(term[0], term[0]), message)


def for_option(name: str, wanted: str, value: object) -> str:
    """Word a `ParameterError`. An option is left out where a parameter would be None or "auto"."""
    option = _GLOSSARY.get(name, f"--{name.replace('_', '-')}")
    wanted = wanted.removeprefix("None or ").removeprefix('"auto" or ')
    return f"{option} must be {wanted}, but it is {value!r}."
