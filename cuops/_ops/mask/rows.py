"""A FlashMask as an input. The counterpart of rows.cuh."""

from __future__ import annotations

from typing import NamedTuple

from cuops._arrays import Layout
from cuops._ops import checks
from cuops._ops.mask.reference import FOREIGN_ROW
from cuops._runtime.fields import Fields, indices


class Rows(NamedTuple):
    """Key j is hidden from the queries [a[j], b[j]) and [c[j], d[j]). Without `four_columns`, [d[j], a[j]) see it."""

    a: Layout
    b: Layout | None
    c: Layout | None
    d: Layout
    four_columns: bool

    @staticmethod
    def checked(mask: Layout, flashmask: bool) -> Rows:
        checks.dtype(mask, checks.INTEGERS)
        if mask.ndim != 4 or mask.shape[:2] != (1, 1) or mask.shape[3] not in (2, 4):
            raise checks.wrong_shape(mask, "[1, 1, kv_token_num, 2 or 4]")
        checks.token_count(mask, mask.shape[2])
        rows = mask.select(0).select(0)
        b, c = (rows.select(1, 1), rows.select(1, 2)) if mask.shape[3] == 4 else (None, None)
        return Rows(rows.select(1, 0), b, c, rows.select(1, mask.shape[3] - 1), flashmask and b is not None)

    def fields(self) -> Fields:
        """The `Rows` struct."""
        columns = {name: indices(column or Layout.null("int32")) for name, column in zip("abcd", self[:4], strict=True)}
        return {**columns, "foreign_row": FOREIGN_ROW}
