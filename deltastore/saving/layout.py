"""Puts the ranks' shards together into tables, and picks who writes each."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from deltastore.errors import MismatchError
from deltastore.store.format import Column, Span, Table
from deltastore.tables import Region


@dataclass(frozen=True)
class LocalLayout:
    """What one rank has. Other ranks need not know of the tables in `local_only`."""

    tables: list[str]
    local_only: frozenset[str]
    shards: dict[Region, dict[str, Column]]


@dataclass(frozen=True)
class Layout:
    """`writers` has the shards that several ranks hold, each with the one rank that writes it."""

    tables: dict[str, Table]
    writers: dict[Region, int]


def merge_layouts(layouts: Sequence[LocalLayout]) -> Layout:
    """`layouts` are by rank. Raises MismatchError unless they make up one model."""
    names = list(dict.fromkeys(name for layout in layouts for name in layout.tables))
    shards: dict[str, dict[Region, dict[str, Column]]] = {name: {} for name in names}
    holders: dict[Region, list[int]] = {}
    everywhere = set(layouts[0].tables) - layouts[0].local_only
    for rank, layout in enumerate(layouts):
        odd = (set(layout.tables) - layout.local_only) ^ everywhere
        if odd:
            raise _disagreement(f"whether there is a table {min(odd)!r} (ranks 0 and {rank})")
        for region, columns in layout.shards.items():
            if shards[region.table].setdefault(region, columns) != columns:
                raise _disagreement(f"the columns of table {region.table!r}")
            holders.setdefault(region, []).append(rank)
    return Layout(
        {name: _table(name, shards[name]) for name in names},
        {region: ranks[0] for region, ranks in holders.items() if len(ranks) > 1},
    )


def check_replicas(digests: Sequence[Mapping[Region, bytes]]) -> None:
    """Takes each rank's digests of the shards that other ranks hold too."""
    first: dict[Region, tuple[int, bytes]] = {}
    for rank, by_region in enumerate(digests):
        for region, own in by_region.items():
            other, expected = first.setdefault(region, (rank, own))
            if own != expected:
                raise MismatchError(
                    f"Ranks {other} and {rank} hold different copies of table "
                    f"{region.table!r}. Bring them in sync before saving: under 2D sharding, "
                    "call sync(), and otherwise wrap the model in DistributedDataParallel."
                )


def _table(name: str, shards: dict[Region, dict[str, Column]]) -> Table:
    sizes = {(region.table_rows, region.dim) for region in shards}
    if len(sizes) != 1:
        raise _disagreement(f"the size of table {name!r}: {sorted(sizes)}")
    rows, dim = sizes.pop()
    edges = _column_edges(name, list({each._replace(owner=None) for each in shards}), rows, dim)
    tables = [
        Table(
            None if region.keyed else rows,
            {name: _widen(column, region, edges) for name, column in columns.items()},
            region.slots,
        )
        for region, columns in shards.items()
    ]
    for table in tables:
        if table != tables[0]:
            raise _disagreement(f"table {name!r}: {tables[0]}, or {table}")
    return tables[0]


def _column_edges(name: str, regions: list[Region], rows: int, dim: int) -> tuple[int, ...]:
    """Also checks that the shards form a grid with no gap and no overlap."""
    reached: dict[Span, int] = {}  # Per span: how far its rows go without a gap, or -1.
    for region in sorted(regions, key=lambda region: (region.span, region.rows.start)):
        fits = reached.get(region.span, 0) == region.rows.start
        reached[region.span] = region.rows.stop if fits else -1
    edges = (0, *(stop for _, stop in reached))
    if edges[-1] != dim or reached != dict.fromkeys(itertools.pairwise(edges), rows):
        raise _disagreement(f"table {name!r}: its shards leave gaps or overlap")
    return edges


def _widen(column: Column, region: Region, edges: tuple[int, ...]) -> Column:
    """A shard's column as the whole table has it."""
    if not region.split:
        return column
    if column.bits:
        return Column.quantized(column.bits, edges)
    if column.shape:
        return Column(column.dtype, (region.dim,))
    return Column(column.dtype, (len(edges) - 1,), edges)


def _disagreement(what: str) -> MismatchError:
    return MismatchError(f"The ranks disagree on {what}. Build the same model on every rank.")
