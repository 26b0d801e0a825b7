"""Programs that know nothing of rankwise, and so get what "gloo" gives: unchanged.py FOLDER."""

import json
import sys
import tempfile
from pathlib import Path

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def small_problem():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))
    return model, DataLoader(TensorDataset(torch.randn(32, 8), torch.randn(32, 1)), batch_size=4)


def with_accelerate():
    accelerator = accelerate.Accelerator(cpu=True)
    model, loader = small_problem()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for inputs, targets in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.mse_loss(model(inputs), targets))
        optimizer.step()
    return model


def with_trainer():
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    texts = torch.randint(5000, (8, 16), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        scratch,
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=2,
        per_device_train_batch_size=2,
        optim="sgd",
        learning_rate=0.01,
        save_strategy="no",
        report_to="none",
    )
    data = [{"input_ids": it, "labels": it} for it in texts]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    return model


def with_lightning():
    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return nn.functional.mse_loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    module = Module()
    module.model, loader = small_problem()
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
    trainer.fit(module, loader)
    return module


folder, *names = sys.argv[1:]
findings = {}
with tempfile.TemporaryDirectory() as scratch:
    for name in names:
        weights = [it.detach().double() for it in globals()[f"with_{name}"]().parameters()]
        findings[name] = [[it.sum().item(), it.square().sum().item()] for it in weights]
findings["is_gloo"] = isinstance(
    dist.group.WORLD._get_backend(torch.device("cpu")), dist.ProcessGroupGloo
)
(Path(folder) / str(dist.get_rank())).write_text(json.dumps(findings))
