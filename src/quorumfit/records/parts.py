"""What all records are made of, and how their arrays are checked."""

from typing import Annotated, Any, Self

import numpy as np
from msgspec import Meta, Struct

from quorumfit.data.schema import Schema
from quorumfit.models.frame import Frame

Array = np.ndarray
Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]


class Record(Struct, frozen=True, forbid_unknown_fields=True, eq=False):
    """Named values. msgspec checks their types, and a `check` method their shapes."""

    def require_shapes(self, dtype: type = np.float64, /, **shapes: tuple[int, ...]) -> None:
        """Refuse arrays of another type or shape. Compiled kernels check no bounds, so we must."""
        for name, shape in shapes.items():
            array = getattr(self, name)
            if array is not None:
                suits = array.dtype == dtype and array.shape == shape
                require(suits, f"{name}, {array.dtype} of shape {array.shape}, is out of place")


def require(holds: Any, otherwise: str) -> None:
    if not holds:
        raise ValueError(otherwise)


class Scaling(Record, frozen=True):
    """A standardised value is (x − center) / scale, or x / scale if it is not `centered`."""

    center: Array
    scale: Array
    tied: Array  # most rows share one value, as in a dummy
    target_center: Array
    target_scale: Array
    centered: bool

    @classmethod
    def of(cls, frame: Frame) -> Self:
        targets = frame.target_center, frame.target_scale
        return cls(frame.center, frame.scale, frame.tied, *targets, frame.centered)

    def restored(self) -> Frame:
        targets = self.target_center, self.target_scale
        return Frame(self.center, self.scale, self.tied, *targets, self.centered)

    def check(self, schema: Schema) -> None:
        p, y = (len(schema.numbers),), (len(schema.targets),)
        self.require_shapes(center=p, scale=p, target_center=y, target_scale=y)
        self.require_shapes(np.bool_, tied=p)
