"""The planner's worksheet: which stored names are still free, and what has found no partner."""

from dataclasses import dataclass

from deltastore.loading.options import LoadOptions, by_new_name, renamed
from deltastore.model import LiveModel
from deltastore.store.format import MODEL
from deltastore.store.read import DenseState, Snapshot


@dataclass
class Pairing:
    """`tables` and `values` map names in the model to the store's tables and `state_dict` keys.

    The planner takes each out as it uses it, so what is left at the end is unused. `unfit` has
    what the model has and cannot get, each with the reason.
    """

    tables: dict[str, str]
    values: dict[str, str]
    unfit: dict[str, str]

    @staticmethod
    def start(
        snapshot: Snapshot, dense: DenseState, model: LiveModel, options: LoadOptions
    ) -> "Pairing":
        tables, keys = list(snapshot.tables), [key.removeprefix(MODEL) for key in dense.keys(MODEL)]
        unfit = {}
        for old, new in options.rename.items():
            if all(renamed(name, {old: new}) is None for name in [*tables, *keys]):
                unfit[old] = "is in rename=, but starts no name in the store"

        def for_this_rank(names: list[str]) -> dict[str, str]:
            found = by_new_name(names, options.rename)
            return {new: old for new, old in found.items() if not model.is_elsewhere(new)}

        return Pairing(for_this_rank(tables), for_this_rank(keys), unfit)
