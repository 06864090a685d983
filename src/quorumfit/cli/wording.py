"""The library's messages name Python's parameters. These name the command line's options."""

import re
from functools import partial

_OPTIONS = {
    r"\b[a-z_]+=(?:\[[^\]]*\]|'[^']*'|\"[^\"]*\"|\S*) \((--[^()]*)\)": r"\1",
    r"\bmax_outliers\b": "--max-outliers",
    r"^n_components(?= must)": "--components",
    r"\bn_features=": "",
    r"^sample_weight(?= is)": "--weight",
    r"\bscale=True\b": "--scale",
    r"\bshards=(?: to fit)?": "--shard-by",
    r"^shards(?= has )": "--shard-by",
    r"^y(?= names )": "--target",
    r"^(alpha|timeout|interval|decimal|separator|header|encoding)(?= must| ')": r"--\1",
    r"^date_order\b": "--date-order",
    r"\balpha(?= > 0)": "--alpha",
    r"(?<=must be )(?:None|\"auto\") or ": "",
    r"\bUse RobustRegression\b": "Use quorumfit regress",
    r"\bUse RobustLogisticRegression\b": "Use quorumfit classify",
    r"\bUse RobustPCA\b": "Use quorumfit pca",
    r"^RobustPCA\b": "pca",
    r"^RobustCovariance\b": "covariance",
    r"(?<=Leave them out)(?=, name one)": " with --features",
}
# Messages quote the user's own names, which must stay as they are.
_QUOTED = r"(?<!\w)'[^']*'(?!\w)"


def in_options(message: str) -> str:
    """Rewrite a message for someone at the command line."""
    for pattern, option in _OPTIONS.items():
        rewrite = partial(_rewrite, option)
        message = re.sub(f"(?:{pattern})|(?P<quoted>{_QUOTED})", rewrite, message)
    return message


def _rewrite(option: str, match: re.Match[str]) -> str:
    return match["quoted"] or match.expand(option)
