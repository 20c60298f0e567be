"""Tables in the kernel `fused_triton`, which TorchRec's wheels leave out."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from deltastore.errors import UnsupportedError
from deltastore.store.format import WEIGHT
from deltastore.tables.shard import Region, Shard
from deltastore.tables.torchrec.fused import FusedState

TRITON_OWNER = "TritonBatchedFusedEmbeddingBag"
_COLUMNS = {"sum": "momentum1"}


class TritonShard(Shard):
    def __init__(self, region: Region, tbe: Any, index: int) -> None:
        super().__init__(region)
        states = tbe.get_optimizer_state()
        state = (states[index] if states else None) or {}
        if state.keys() - _COLUMNS.keys():
            raise UnsupportedError(
                f"Table {region.table!r} has the optimizer state {list(state)} in a Triton kernel, "
                "which deltastore does not know. Use SGD, Adagrad or the kernel 'fused'."
            )
        self._columns = {WEIGHT: tbe.split_embedding_weights()[index].detach()}
        self._columns |= {_COLUMNS[key]: tensor.detach() for key, tensor in state.items()}

    def tensors(self) -> dict[str, Tensor]:
        return self._columns


class TritonState(FusedState):
    def kernel_state(self) -> dict[str, Any]:
        return {"lr": float(self.tbe.learning_rate), "iter": 0}

    def load_kernel_state(self, kernel: Mapping[str, Any]) -> None:
        self.tbe.learning_rate = kernel["lr"]


def triton_optimizer(owner: Any) -> str:
    """The name of FBGEMM's type for it."""
    chosen = (owner.config.fused_params or {}).get("optimizer")
    return "EXACT_SGD" if chosen is None else str(chosen.name)
