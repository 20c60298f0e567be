"""Warm start."""

import dataclasses
import logging
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from deltastore.errors import DeltaStoreError
from deltastore.loading.options import Wishes
from deltastore.loading.planner import match, refusal
from deltastore.loading.rows import load_shards
from deltastore.model.live_model import LiveModel
from deltastore.storage.folder import Folder, Url
from deltastore.store.read.history import History
from deltastore.store.read.snapshot import Snapshot
from deltastore.store.version import Version
from deltastore.tables.shard import BOOKKEEPING

log = logging.getLogger("deltastore")


def load(
    model: nn.Module,
    url: Url,
    *,
    version: int | None = None,
    step: int | None = None,
    tables: Collection[str] | None = None,
    rename: Mapping[str, str] | None = None,
    strict: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Version:
    """Loads weights, identities and dense state, and no optimizer state or random generator.

    A table may have grown, and floats may have another dtype. Each rank loads its own shards
    without talking to the others, so name a `version` if the store is still being written.

    Args:
        tables: Only these tables load, with only the dense state that `rename` mentions.
        rename: Maps name prefixes in the store to prefixes in the model.
        strict: If False, what does not match is skipped, and listed in the result's `skipped`.
    """
    wishes = Wishes(tables, rename or {}, True if tables is None else None, BOOKKEEPING)
    live = LiveModel(model)
    live.flush()
    history = History.open(Folder(url, storage_options))
    snapshot = Snapshot.open(history, history.resolve(version, step))
    matching = match(snapshot, live, wishes)
    skipped = matching.unused | matching.unfit
    if skipped and strict:
        raise refusal(skipped, "Pass tables= or rename=, or strict=False to skip these.")
    for name, reason in skipped.items():
        log.warning("Skipped %r: it %s.", name, reason)
    try:
        for action in matching.actions:
            action()
        load_shards(snapshot, matching.bindings)
    except DeltaStoreError as error:
        error.args = (f"{error} The model is partly loaded.",)
        raise
    return dataclasses.replace(snapshot.record.version(), skipped=skipped)
