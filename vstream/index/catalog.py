"""Several indexes, each with its filters, numbered as one table."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from vstream.base.arrays import Ints, Mask, bounds, change_points, locate
from vstream.index.selectors import Rows, Selector
from vstream.index.table import Chunk, Index


@dataclass(frozen=True)
class Part:
    index: Index
    selectors: tuple[Selector, ...] = ()
    repeat: float = 1.0
    name: str | None = None

    def keeps(self, chunk: Chunk) -> Mask:
        kept = np.ones(chunk.rows, bool)
        for selector in self.selectors:
            kept &= selector.keeps(chunk)
        return kept


@dataclass(frozen=True, eq=False)
class Catalog:
    """A sample's number, here called its row, runs on from one part to the next."""

    parts: tuple[Part, ...]
    order: Ints | None = None  # rows in the sequence that `subset` asked for

    @cached_property
    def part_bounds(self) -> Ints:
        return bounds([part.index.rows for part in self.parts])

    @property
    def is_remote(self) -> bool:
        return any(part.index.store.is_remote for part in self.parts)

    def narrowed(self, selector: Callable[[Part], Selector]) -> "Catalog":
        parts = (replace(p, selectors=(*p.selectors, selector(p))) for p in self.parts)
        return replace(self, parts=tuple(parts))

    def subset(self, rows: Ints) -> "Catalog":
        rising = np.sort(rows)
        cuts = np.searchsorted(rising, self.part_bounds)
        own = (rising[a:b] - self.part_bounds[n] for n, (a, b) in enumerate(pairwise(cuts)))
        return replace(self.narrowed(lambda _: Rows(next(own))), order=rows)

    def scan(self) -> Iterator[tuple[int, Chunk, Mask]]:
        """Each chunk, with the number of its part and the rows that the filters keep."""
        for number, part in enumerate(self.parts):
            for chunk in part.index.chunks():
                yield number, chunk, part.keeps(chunk)

    def select(self, columns: Sequence[str]) -> tuple[Ints, pa.Table]:
        """The rows that are kept, in order, and these columns of them."""
        found, tables = [np.zeros(0, np.int64)], []
        for number, chunk, kept in self.scan():
            found.append(np.flatnonzero(kept) + chunk.start + self.part_bounds[number])
            if columns:
                tables.append(pa.table({name: chunk.arrow(name) for name in columns}).filter(kept))
        rows: Ints = np.concatenate(found)
        table = pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})
        if self.order is None:
            return rows, table
        sequence = self.sequence(rows)
        return rows[sequence], table.take(sequence) if tables else table

    def sequence(self, rows: Ints) -> Ints:
        """The indices that put `rows` into `self.order`."""
        assert self.order is not None
        sorter = np.argsort(self.order)
        return np.argsort(sorter[np.searchsorted(self.order, rows, sorter=sorter)])

    def take(self, rows: Ints) -> pa.Table:
        """What the reader needs to know of `rows`, in their order, with the `part` of each."""
        sorter = np.argsort(rows, kind="stable")
        rising = rows[sorter].astype(np.int64)
        parts = locate(self.part_bounds, rising)
        table = pa.concat_tables(
            self.parts[parts[a]].index.take(rising[a:b] - self.part_bounds[parts[a]])
            for a, b in pairwise(change_points(parts))
        )
        return table.append_column("part", pa.array(parts)).take(np.argsort(sorter))

    def member_names(self) -> Iterator[str]:
        """The names in use, perhaps repeated. Stop early to save reading the whole index."""
        for part in self.parts:
            for chunk in part.index.chunks():
                names = pc.struct_field(pc.list_flatten(chunk.arrow("members")), "name")
                yield from pc.unique(names).to_pylist()
