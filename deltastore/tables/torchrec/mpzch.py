"""Multi-probe zero-collision hashing (MPZCH), whose buffers line up with the table's rows."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from deltastore.storage import ceil_div
from deltastore.store.format import ALIAS, IDENTITIES, Slots, Tagged

_COLUMNS = (IDENTITIES, "metadata", "runtime_meta")


class Mpzch:
    def __init__(self, module: Any) -> None:
        self._module = module
        # Each 2D replica counts its own lookups there, and `sync` leaves the counts alone.
        counts_lookups = getattr(module, "_track_id_freq", False)
        self.per_replica: tuple[str, ...] = ("runtime_meta",) if counts_lookups else ()

    def slots(self) -> Slots:
        module = self._module
        edges, buckets, size = tuple(module._output_segments), module._buckets, module.input_size()
        if not module.input_mapper._inference_dispatch_div_train_world_size:
            return Slots(edges, -1, size)
        # The module then stores only what an id's bucket does not already say.
        if size:
            return Slots(edges, -1, size, step=ceil_div(size, buckets))
        return Slots(edges, -1, size, scale=buckets, step=1)

    def tensors(self) -> dict[str, Tensor]:
        found = {name: getattr(self._module, f"_hash_zch_{name}", None) for name in _COLUMNS}
        return {name: tensor.detach() for name, tensor in found.items() if tensor is not None}

    def aliases(self, table: str) -> Mapping[str, Tagged]:
        return {f"_hash_zch_{name}": Tagged(ALIAS, [table, name]) for name in self.tensors()}

    def flush(self) -> None:
        pass

    def after_writes(self) -> None:
        pass
