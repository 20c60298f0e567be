"""What a new layer will be, settled before any of it is written."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field

from msgspec.structs import replace

from deltastore.storage import Encoding
from deltastore.store.format import DELETED, IDS, Block, Part, Span, Table, row_sizes, widest_row
from deltastore.store.write.bundle import Bundle


@dataclass(frozen=True)
class Draft:
    """Small and picklable, so that the leader can hand it to the other ranks.

    `tables` lists every table of the version, changed or not. The layer holds all rows of those in
    `whole`. A `full` layer holds all tables whole, and starts a new chain. `format` is the store's.
    `restored_from` and `rests_on` are for the record.
    """

    path: str
    format: int
    encoding: Encoding
    tables: Mapping[str, Table]
    whole: frozenset[str]
    full: bool
    ranks: int = 1
    restored_from: int | None = None
    rests_on: tuple[tuple[int, int], ...] = ()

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


@dataclass(eq=False)
class PartPlan:
    """A part while it is being written.

    `part` is its layout, with no blocks. Its `rows`, and `size` in raw bytes, are upper bounds. The
    writer fills in the other fields as rows come.
    """

    table: str
    schema: Table
    part: Part
    size: int
    bundle: Bundle | None = None
    rows: int = 0
    blocks: list[Block | Future[Block]] = field(default_factory=list)

    @property
    def chunk_rows(self) -> int:
        return self.part.chunk_rows

    def unwritten(self) -> "PartPlan":
        """A copy for another writer."""
        return PartPlan(self.table, self.schema, self.part, self.size)

    def written(self) -> Part:
        """Waits for its blocks."""
        blocks = [block if isinstance(block, Block) else block.result() for block in self.blocks]
        bundle = self.bundle.name if self.bundle else ""
        return replace(self.part, rows=self.rows, blocks=blocks, bundle=bundle)
