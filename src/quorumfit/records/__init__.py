"""The public record of a fitted model: plain statistical quantities, and no private class.

A model file is this record. Its names are the format, so a field may be added, with a default
that earlier files mean, but any other change needs a migration in `quorumfit.storage`.
"""

from quorumfit.records.cells import CellRecord
from quorumfit.records.linear import LinearRecord
from quorumfit.records.model import ModelRecord
from quorumfit.records.scatter import ScatterRecord

__all__ = ["CellRecord", "LinearRecord", "ModelRecord", "ScatterRecord"]
