"""What a fit leaves for people: a page of findings, flagged rows, predictions, repaired files."""

from quorumfit.report.cleaned import write_cleaned
from quorumfit.report.flagged import write_flagged
from quorumfit.report.page import write_report
from quorumfit.report.predictions import write_predictions

__all__ = ["write_cleaned", "write_flagged", "write_predictions", "write_report"]
