"""Trains on two ranks under Lightning or accelerate, and writes down which samples this rank saw."""

import json
import os
import sys
from collections import defaultdict
from pathlib import Path

import torch
from torch.utils.data import DataLoader

from stoker.torch import Dataset, Loader

seen = defaultdict(list)


def number(sample):
    return float(sample["data"][0])


def loaders():
    """Made before the framework has started the process group, as scripts do."""
    dataset = Dataset("stoker://data/rows", transform=number)
    return Loader(dataset, 4), Loader(dataset, 10, shuffle=False, drop_last=False), DataLoader(dataset, 2)


def under_lightning(folder):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.name, self.weight = name, torch.nn.Parameter(torch.ones(()))

        def training_step(self, batch):
            seen[f"{self.name} {self.current_epoch}"] += batch.tolist()
            return self.weight * batch.sum()

        def validation_step(self, batch):
            if not self.trainer.sanity_checking:
                seen[f"validation {self.current_epoch}"] += batch.tolist()

        def configure_optimizers(self):
            return torch.optim.SGD([self.weight], 0)

    def trainer(**options):
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        saves = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", every_n_train_steps=4, save_top_k=-1)
        return lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", callbacks=saves, **quiet, **options)

    ours, validation, stock = loaders()
    trainer(max_epochs=2).fit(Model("ours"), ours, validation)
    trainer(max_epochs=2).fit(Model("resumed"), loaders()[0], ckpt_path=folder / "step=4.ckpt")
    (first := trainer(max_epochs=1)).fit(Model("stock"), stock)
    first.save_checkpoint(folder / "end.ckpt")  # from which Lightning gives no loader its state
    trainer(max_epochs=2).fit(Model("after an epoch"), loaders()[0], ckpt_path=folder / "end.ckpt")


def under_accelerate(folder):
    from accelerate import Accelerator

    ours, validation, stock = loaders()
    accelerator = Accelerator(cpu=True)
    ours, validation, stock = accelerator.prepare(ours, validation, stock)
    accelerator.register_for_checkpointing(ours)

    def run(name, epoch, batches):
        for batch in batches:
            seen[f"{name} {epoch}"] += batch.tolist()
            if name == "ours" and ours.step == 3:
                accelerator.save_state(folder / "state")

    for epoch in range(2):
        run("ours", epoch, ours)
        run("validation", epoch, validation)
    run("stock", 0, stock)
    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "state")
    for epoch in range(2):
        run("resumed", epoch, ours)


if __name__ == "__main__":
    folder = Path(sys.argv[2])
    globals()[f"under_{sys.argv[1]}"](folder)
    (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(seen))
    torch.distributed.destroy_process_group()
