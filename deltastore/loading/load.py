"""Warm start."""

import dataclasses
import logging
import time
from collections.abc import Collection, Mapping
from typing import Any

from torch import nn

from deltastore.errors import noting
from deltastore.loading.options import LoadOptions, to_rename
from deltastore.loading.plan import LoadPlan
from deltastore.loading.planner import plan_load
from deltastore.loading.restore import FoundVersion
from deltastore.model import LiveModel
from deltastore.storage import Folder, Url
from deltastore.store import Version, VersionName, to_flag
from deltastore.store.format import BOOKKEEPING
from deltastore.store.read import History, moving_on, reading_ahead

log = logging.getLogger("deltastore")


def load(
    model: nn.Module,
    url: Url,
    *,
    version: VersionName | None = None,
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
    strict = to_flag(strict, "strict")
    options = LoadOptions(
        advice="Check its names against tables= and rename=, or pass strict=False to skip these.",
        tables=tables,
        rename=to_rename(rename),
        dense="all" if tables is None else "renamed",
        columns=BOOKKEEPING,
        skip_unfit=not strict,
        skip_unused=not strict,
    )
    live, started = LiveModel(model), time.perf_counter()
    folder = Folder(url, storage_options)

    def attempt() -> tuple[FoundVersion, LoadPlan]:
        with reading_ahead(folder) as view:
            history = History.open(view)
            found = FoundVersion.of(history, history.resolve(version, step))
        plan = plan_load(found.open(folder), live, options)
        with noting("The model is partly loaded."):
            plan.apply()
        return found, plan

    found, plan = moving_on(attempt, version, step)
    for name, reason in plan.skipped.items():
        log.warning("Skipped %r: it %s.", name, reason)
    log_loaded("Loaded", plan, started)
    return dataclasses.replace(found.version, skipped=plan.skipped)


def log_loaded(verb: str, plan: LoadPlan, started: float) -> None:
    record, layers, seconds = (
        plan.snapshot.record,
        plan.snapshot.layers,
        time.perf_counter() - started,
    )
    log.info(
        "%s version %d at step %d: %d layers in %.3f s.",
        *(verb, record.number, record.step, len(layers), seconds),
    )
