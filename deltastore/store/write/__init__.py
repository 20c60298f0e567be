"""Writes to a store. Every layer goes through a `Transaction`: begin, add rows, commit."""

from deltastore.store.write.committer import Committer, LostStoreError
from deltastore.store.write.draft import Draft, PartPlan
from deltastore.store.write.layer_writer import LayerWriter, Share
from deltastore.store.write.rewriting import commit_copy, copy_dense, copy_version, draft_of_copy
from deltastore.store.write.row_commit import commit_rows
from deltastore.store.write.transaction import Transaction

__all__ = [
    "Committer",
    "Draft",
    "LayerWriter",
    "LostStoreError",
    "PartPlan",
    "Share",
    "Transaction",
    "commit_copy",
    "commit_rows",
    "copy_dense",
    "copy_version",
    "draft_of_copy",
]
