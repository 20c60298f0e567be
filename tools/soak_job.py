"""The small model that the soak trains."""

import hashlib
from pathlib import Path

import torch
from torch import Tensor, nn

from deltastore import Checkpointer

ROWS = 5000


class Job:
    """Two tables, a dense layer, their optimizer, and a slow copy of one table in `state=`."""

    def __init__(self, seed: int) -> None:
        torch.set_num_threads(1)
        torch.manual_seed(seed)
        tables = [nn.Embedding(ROWS, 8, sparse=True) for _ in range(2)]
        self.model = nn.ModuleList([*tables, nn.Linear(8, 1)])
        self.optimizer = torch.optim.Adagrad(self.model.parameters(), lr=0.1)
        self.average = nn.Embedding(ROWS, 8).requires_grad_(False)
        torch.sparse.check_sparse_tensor_invariants.disable()

    def train(self) -> None:
        (users, items, head), ids = self.model, torch.randint(ROWS, (2, 100))
        self.optimizer.zero_grad()
        (head(users(ids[0]) * items(ids[1])) - 1).square().mean().backward()
        self.optimizer.step()
        self.average.weight[ids[0]] += users(ids[0]).detach() / 10

    def attach(self, url: str | Path, keep_last: int | None = None) -> Checkpointer:
        state = {"average": self.average}
        return Checkpointer(
            self.model,
            url,
            optimizer=self.optimizer,
            state=state,
            chunk_bytes=1 << 14,
            keep_last=keep_last,
        )

    def weights_digest(self) -> int:
        return digest(*self.model.parameters())

    def state_digest(self) -> int:
        sums = [self.optimizer.state[each]["sum"] for each in self.model.parameters()]
        return digest(*self.model.parameters(), *sums, self.average.weight, torch.get_rng_state())


def digest(*tensors: Tensor) -> int:
    data = b"".join(each.detach().numpy().tobytes() for each in tensors)
    return int.from_bytes(hashlib.sha256(data).digest()[:8]) or 1
