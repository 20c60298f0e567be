"""What a new layer will be, settled before any of it is written."""

from collections.abc import Mapping
from dataclasses import dataclass

from deltastore.storage import Encoding
from deltastore.store.format import DELETED, IDS, Part, Span, Table, row_sizes, widest_row


@dataclass(frozen=True)
class Draft:
    """Small and picklable, so that the leader can hand it to the other ranks.

    `tables` lists every table of the version, changed or not. The layer holds all rows of those in
    `whole`. A `full` layer holds all tables whole, and starts a new chain. `format` is the store's.
    """

    path: str
    format: int
    encoding: Encoding
    tables: Mapping[str, Table]
    whole: frozenset[str]
    full: bool
    ranks: int = 1

    @staticmethod
    def of_full_layer(
        path: str, format: int, encoding: Encoding, tables: Mapping[str, Table], ranks: int = 1
    ) -> "Draft":
        return Draft(path, format, encoding, tables, frozenset(tables), full=True, ranks=ranks)

    def bundles(self, size: int) -> bool:
        """Whether arrays of that many bytes together go into a bundle."""
        return self.format > 1 and size <= self.encoding.object_bytes

    def chunks_per_object(self, size: int) -> int:
        return 0 if self.format == 1 or self.bundles(size) else self.encoding.chunks_per_object

    def plan_part(
        self,
        table: str,
        rows: int,
        *,
        group: str = "",
        spans: Mapping[str, Span | None] | None = None,
    ) -> "PartPlan":
        """Lays out one shard's rows. There may turn out to be fewer than `rows`.

        `spans` names the columns that the shard holds. The default is all of every column.
        """
        schema = self.tables[table]
        arrays = dict.fromkeys(schema.columns) if spans is None else dict(spans)
        if schema.keyed or not self.full:
            arrays[IDS] = None
        return self._plan(table, rows, group, arrays)

    def plan_tombstones(self, table: str, rows: int, group: str) -> "PartPlan":
        return self._plan(table, rows, group, {DELETED: None})

    def _plan(
        self, table: str, rows: int, group: str, arrays: Mapping[str, Span | None]
    ) -> "PartPlan":
        schema = self.tables[table]
        chunk_rows = self.encoding.chunk_rows(rows, widest_row(schema, arrays))
        by_name = {name: arrays[name] for name in sorted(arrays)}  # Parsers may not keep the order.
        size = rows * sum(row_sizes(schema, arrays))
        part = Part(group, rows, chunk_rows, by_name, [], "", self.chunks_per_object(size))
        return PartPlan(table, schema, part, size)


@dataclass(frozen=True, eq=False)
class PartPlan:
    """A part before its rows are written. `part` has no blocks, and `size` is in raw bytes.

    That and its `rows` are upper bounds.
    """

    table: str
    schema: Table
    part: Part
    size: int

    @property
    def chunk_rows(self) -> int:
        return self.part.chunk_rows
