"""A store of versions, and the values that go in and out of it. Never imports torch.

`DeltaStore` is the store as users see it. The work is done in four packages, each of which
imports only from those before it: `format`, `read`, `write` and `maintenance`.
"""

from deltastore.store.arguments import (
    VersionName,
    check_callable,
    check_name,
    is_number,
    to_choice,
    to_chosen_rows,
    to_count,
    to_flag,
    to_ids,
    to_integer,
    to_names,
    to_number,
    to_tag,
    to_version_or_step,
)
from deltastore.store.delta_store import DeltaStore, folder_of
from deltastore.store.maintenance import Erased, Problem, Pruned, Repaired, Report
from deltastore.store.results import ColumnInfo, Progress, TableInfo, Turnover, Version
from deltastore.store.rows import Rows, import_pyarrow
from deltastore.store.selection import (
    Selection,
    as_ids,
    assign,
    between,
    common_ids,
    distinct,
    in_batches,
    merge_sorted,
    shift,
    union,
)
