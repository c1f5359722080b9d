"""The ways to keep some rows of an index and not others."""

import pickle
from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vstream.base.arrays import Ints, Mask
from vstream.base.hashing import Purpose, hash_ints, hash_strings, uniform
from vstream.index.table import Chunk

_POSITION = "\0position"


class Selector(Protocol):
    def keeps(self, chunk: Chunk) -> Mask: ...

    def identity(self) -> bytes:
        """Equal for two selectors only if they keep the same rows."""


@dataclass(frozen=True, eq=False)
class Filter:
    expression: pc.Expression
    columns: tuple[str, ...]

    @classmethod
    def bind(cls, expression: pc.Expression, schema: pa.Schema) -> Self:
        if not isinstance(expression, pc.Expression):
            raise TypeError(
                "filter takes a pyarrow.compute expression, such as pc.field('score') > 5; got "
                f"{expression!r}. To reject a sample by its content, raise vstream.Skip in .map."
            )
        empty = schema.empty_table()
        if error := _failure(expression, empty):
            columns = ", ".join(f"{field.name} ({field.type})" for field in schema if _flat(field))
            raise ValueError(f"Cannot filter by {expression}: {error}. The columns are {columns}.")
        # Arrow cannot list the columns of an expression, but it can tell when one is missing.
        used = (name for name in schema.names if _failure(expression, empty.drop_columns(name)))
        return cls(expression, tuple(used))

    def keeps(self, chunk: Chunk) -> Mask:
        columns = {name: chunk.arrow(name) for name in self.columns}
        table = pa.table({**columns, _POSITION: np.arange(chunk.rows)})
        kept = np.zeros(chunk.rows, bool)
        kept[table.filter(self.expression)[_POSITION].to_numpy()] = True
        return kept

    def identity(self) -> bytes:
        return pickle.dumps(self.expression)  # its text form shortens long value sets


def _failure(expression: pc.Expression, table: pa.Table) -> str:
    try:
        table.filter(expression)
    except pa.ArrowException as error:
        return str(error).splitlines()[0].partition(" in key: ")[0]
    return ""


def _flat(field: pa.Field) -> bool:
    return not pa.types.is_nested(field.type)


@dataclass(frozen=True)
class Holdout:
    fraction: float
    held: bool
    depth: int  # a second holdout must not repeat the first one's choice

    def keeps(self, chunk: Chunk) -> Mask:
        hashes = hash_strings(hash_ints(Purpose.HOLDOUT, self.depth), chunk.arrow("key"))
        held = uniform(hashes) < self.fraction
        return held if self.held else ~held

    def identity(self) -> bytes:
        return repr(self).encode()


@dataclass(frozen=True, eq=False)
class Rows:
    rows: Ints  # sorted

    def keeps(self, chunk: Chunk) -> Mask:
        first, last = np.searchsorted(self.rows, [chunk.start, chunk.stop])
        kept = np.zeros(chunk.rows, bool)
        kept[self.rows[first:last] - chunk.start] = True
        return kept

    def identity(self) -> bytes:
        return self.rows.tobytes()
