"""Writes to a store. Every layer goes through a `Transaction`: begin, add rows, commit."""

from deltastore.store.write.committer import Committer, upgrade_store
from deltastore.store.write.draft import Draft
from deltastore.store.write.layer_writer import LayerWriter, RowValues, Share
from deltastore.store.write.mending import MendingHistory
from deltastore.store.write.replacing import Replacement, settle, write_root
from deltastore.store.write.rewriting import (
    commit_copy,
    copy_dense,
    copy_tables,
    copy_version,
    draft_of_copy,
    merge_dense,
)
from deltastore.store.write.row_commit import commit_rows
from deltastore.store.write.transaction import OutdatedError, Transaction
from deltastore.store.write.windows import (
    RowBuffer,
    TableWriter,
    aligned,
    size_in_buffer,
    window_rows,
)
