"""A LightningModule around the plain model, and a Trainer that is quiet."""

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader

from tests.support import plain
from tests.support.states import whole

STEPS = 4  # In an epoch, on one rank.


class Module(pl.LightningModule):
    def __init__(self, rows=20_000, seed=0, sparse=True):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.net = plain.Net(rows, sparse=sparse)

    def on_train_batch_start(self, *_):
        torch.manual_seed(self.global_step)  # Lightning's own files have no random generators.

    def training_step(self, ids):
        return self.net(ids)

    def validation_step(self, ids):
        self.log("score", float([5, 2, 1, 4, 3, 6][self.current_epoch % 6]), batch_size=1)

    def test_step(self, ids):
        self.log("loss", self.net(ids), batch_size=1)

    def configure_optimizers(self):
        optimizer = torch.optim.Adagrad(self.parameters(), lr=0.1)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9)]

    def train_dataloader(self):
        return DataLoader(torch.cat([plain.ids_at(step) for step in range(STEPS)]), 8)

    val_dataloader = test_dataloader = train_dataloader


def trainer(*callbacks, **options):
    quiet = dict.fromkeys(["logger", "enable_progress_bar", "enable_model_summary"], False)
    return pl.Trainer(
        callbacks=list(callbacks),
        **quiet | {"accelerator": "cpu", "num_sanity_val_steps": 0} | options,
    )


def state_of(trainer):
    optimizers = [each.state_dict() for each in trainer.optimizers]
    module = trainer.lightning_module
    return whole([module.state_dict(), optimizers, trainer.global_step, torch.get_rng_state()])
