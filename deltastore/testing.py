"""Checks for the code that users plug in."""

import tempfile
from collections.abc import Callable, Mapping

import torch
from torch import Tensor, nn

from deltastore.errors import InvalidInputError
from deltastore.loading import load
from deltastore.tables import KeyedTable, keyed_tables_in
from deltastore.training import Checkpointer

__all__ = ["check_table_kind"]

_Contents = dict[str, dict[str, Tensor]]


def check_table_kind(
    make: Callable[[], nn.Module], train: Callable[[nn.Module, int], object], steps: int = 4
) -> None:
    """Raises an AssertionError that names the fault, unless saves of those tables are exact.

    `make()` builds a new model, and `train(model, step)` runs one step. That should add, update and
    evict rows, and depend only on the model, the step and the global random generators.
    """
    if not isinstance(steps, int) or steps < 2:
        raise InvalidInputError(f"steps must be an integer of at least 2, not {steps!r:.60}.")
    model, states = make(), []
    with tempfile.TemporaryDirectory() as url:
        with Checkpointer(model, url) as checkpointer:
            for step in range(steps):
                train(model, step)
                states.append(_contents(model))
                _expect(_contents(model), states[-1], "`read` or `keys` changes the table")
                checkpointer.save(step)
        if not any(len(table["keys"]) for table in states[-1].values()):
            raise AssertionError("The model has no registered table, or training gives it no rows.")
        for step, state in enumerate(states):
            with Checkpointer(fresh := make(), url) as checkpointer:
                checkpointer.restore(step=step)
            fault = "`changed_keys` misses a change" if step else "`write` does not undo `read`"
            _expect(_contents(fresh), state, f"Step {step} comes back wrong, so {fault}")
            if step + 1 < steps:
                train(fresh, step + 1)
                fault = "`read` and `state_dict` leave out some state"
                _expect(_contents(fresh), states[step + 1], f"Resumed training differs, so {fault}")
        with Checkpointer(model, url) as checkpointer:
            checkpointer.restore(step=0)
        _expect(_contents(model), states[0], "A rollback fails, so `delete` or `write` is wrong")
        load(server := make(), url)
        served, expected = (
            {name: {n: table[n] for n in ("keys", "weight")} for name, table in each.items()}
            for each in (_contents(server), states[-1])
        )
        _expect(served, expected, '`write` is wrong when it gets only "weight"')
    for table in keyed_tables_in(model).values():
        _write_and_reuse_the_buffers(table)
    _expect(_contents(model), states[0], "`write` keeps its arguments, and must copy them")


def _write_and_reuse_the_buffers(table: KeyedTable) -> None:
    keys = table.keys().cpu()
    columns = {name: values.to("cpu", copy=True) for name, values in table.read(keys).items()}
    table.write(keys, columns)
    for values in columns.values():
        values.zero_()


def _contents(model: nn.Module) -> _Contents:
    found = {}
    for name, table in keyed_tables_in(model).items():
        keys = table.keys().cpu().sort().values
        found[name] = {"keys": keys} | {n: v.detach().clone() for n, v in table.read(keys).items()}
    return found


def _expect(actual: _Contents, expected: Mapping[str, Mapping[str, Tensor]], fault: str) -> None:
    for table, columns in expected.items():
        for name, values in columns.items():
            if not torch.equal(_bits(actual[table][name]), _bits(values)):
                raise AssertionError(f"{fault}. See {name!r} of table {table!r}.")


def _bits(values: Tensor) -> Tensor:
    return values.cpu().flatten().clone(memory_format=torch.contiguous_format).view(torch.uint8)
