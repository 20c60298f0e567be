"""A job under Accelerate, whose state is global: run it in a process of its own."""

import os

import torch
import torch.distributed as dist
from accelerate import Accelerator
from accelerate.utils import DataLoaderConfiguration
from torch.utils.data import DataLoader

from deltastore import Batches, Checkpointer
from tests.support.plain import Net
from tests.support.states import collect_warnings, whole


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 88

    def __getitem__(self, at):
        return at * 50 + torch.randint(50, ())


def train(url, *, stop=None, accumulate=1, scaler=False, **loading):
    """Returns the last state, the versions saved, and the warnings."""
    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=size, LOCAL_WORLD_SIZE=size)
    os.environ["MASTER_ADDR"] = "127.0.0.1"
    warnings = collect_warnings()
    accelerator = Accelerator(
        cpu=True,
        gradient_accumulation_steps=accumulate,
        dataloader_config=DataLoaderConfiguration(**loading),
    )
    assert accelerator.num_processes == int(size)
    state = {}
    if scaler:  # Accelerate makes one only for a GPU. This one overflows every few steps.
        scaler = torch.amp.GradScaler("cpu", 2.0**100, 2.0**20, 2.0**-20, growth_interval=2)
        state["scaler"] = accelerator.scaler = scaler
    torch.manual_seed(0)
    model = Net(rows=5000, sparse=False)  # Gloo's sparse all-reduce corrupts the heap at times.
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1)
    loader = DataLoader(Noisy(), batch_size=4, shuffle=True)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
    model, optimizer, loader, scheduler = accelerator.prepare(model, optimizer, loader, scheduler)
    batches, versions = Batches(loader, epochs=2), []
    state |= {"batches": batches, "scheduler": scheduler}
    with Checkpointer(model, url, optimizer=optimizer, state=state) as checkpointer:
        resumed = checkpointer.restore()
        step = resumed.step if resumed else 0
        for ids in batches:
            with accelerator.accumulate(model):
                accelerator.backward(model(ids))
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            batches.trained()
            if accelerator.sync_gradients:
                step += 1
                versions.append(checkpointer.save(step).result())
                if step == stop:
                    break
    last = [model.state_dict(), optimizer.state_dict(), scaler and scaler.state_dict(), step]
    return whole(last), versions, warnings
