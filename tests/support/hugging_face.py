"""A small model, and a Hugging Face Trainer that is quiet."""

import torch
from torch import nn
from transformers import TrainingArguments

from tests.support.states import whole

DATA = [{"ids": torch.tensor([7 * n, n]), "labels": torch.tensor(n % 3.0)} for n in range(40)]
SCORES = {2: 5.0, 4: 1.0, 6: 3.0, 8: 4.0, 10: 2.0, 12: 6.0}


class Model(nn.Module):
    def __init__(self, seed, rows):
        super().__init__()
        torch.manual_seed(seed)
        self.items = nn.Embedding(rows, 8)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(8, 1))

    def forward(self, ids, labels):
        logits = self.head(self.items(ids).sum(1))[:, 0]
        return {"loss": (logits - labels).square().mean(), "logits": logits}


def trainer(kind, folder, *callbacks, seed=0, rows=20_000, **options):
    defaults = {"max_steps": 12, "save_steps": 2, "gradient_accumulation_steps": 2}
    defaults |= {"per_device_train_batch_size": 2, "learning_rate": 0.1, "optim": "adagrad"}
    defaults |= {"use_cpu": True, "report_to": "none", "disable_tqdm": True, "logging_steps": 4}
    defaults |= (
        {"metric_for_best_model": "score", "greater_is_better": False}
        if "eval_steps" in options
        else {}
    )
    made = kind(
        Model(seed, rows),
        TrainingArguments(str(folder), **defaults | options),
        train_dataset=DATA,
        eval_dataset=DATA[:4],
        callbacks=list(callbacks),
        compute_metrics=lambda _: {"score": SCORES[made.state.global_step]},
    )
    return made


def state_of(made):
    return whole(
        [made.model.state_dict(), made.optimizer.state_dict(), made.lr_scheduler.get_last_lr()]
    )
