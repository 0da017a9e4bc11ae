"""Stores Fashion-MNIST as PNG objects in class folders, trains a small network on them, and prints its accuracy.

    apt-get install dataset-fashion-mnist && pip install pillow
    python examples/fashion_mnist.py

The images go to the bucket fashion-mnist of the store that STOKER_STORE names, on the first run only.
Fashion-MNIST is by Han Xiao, Kashif Rasul and Roland Vollgraf of Zalando Research.
"""

import argparse
import gzip
import io
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import nn

import stoker
from stoker.torch import Dataset, Loader

BUCKET = "fashion-mnist"
CLASSES = ["t-shirt", "trouser", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "ankle-boot"]


def pngs(source: Path) -> Iterator[tuple[str, bytes]]:
    """Each image as a key, such as train/sandal/00008.png, and its bytes."""
    for split, stem in (("train", "train"), ("test", "t10k")):
        labels = gzip.decompress((source / f"{stem}-labels-idx1-ubyte.gz").read_bytes())[8:]
        pixels = gzip.decompress((source / f"{stem}-images-idx3-ubyte.gz").read_bytes())[16:]
        for number, image in enumerate(np.frombuffer(pixels, np.uint8).reshape(-1, 28, 28)):
            png = io.BytesIO()
            Image.fromarray(image).save(png, "PNG")
            yield f"{split}/{CLASSES[labels[number]]}/{number:05d}.png", png.getvalue()


def store_once(source: Path) -> None:
    bucket = stoker.connect().create_bucket(BUCKET, exist_ok=True)
    if not bucket.exists("complete"):
        print(f"Stored {bucket.put_many(pngs(source)):,} images")
        bucket.put("complete", b"")  # last, so that an interrupted run is done again


def decode(sample: dict[str, Any]) -> tuple[torch.Tensor, int]:
    pixels = np.asarray(Image.open(io.BytesIO(sample["data"])), np.float32)
    return torch.from_numpy(pixels[None] / 255), sample["label"]


def network(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 5, stride=2, padding=2),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, 128),
        nn.ReLU(),
        nn.Linear(128, classes),
    )


def train(epochs: int) -> nn.Module:
    dataset = Dataset(f"stoker://{BUCKET}/train", labels=True, transform=decode)
    loader = Loader(dataset, global_batch_size=128)
    model = network(len(dataset.classes))
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, total_steps=epochs * len(loader))
    for epoch in range(epochs):
        total = 0.0
        for images, labels in loader:
            loss = nn.functional.cross_entropy(model(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            total += loss.item()
        print(f"Epoch {epoch + 1}: loss {total / len(loader):.3f}", flush=True)
    return model


@torch.no_grad()
def evaluate(model: nn.Module) -> None:
    dataset = Dataset(f"stoker://{BUCKET}/test", labels=True, transform=decode)
    model.eval()
    correct = seen = 0
    for images, labels in Loader(dataset, global_batch_size=512, shuffle=False, drop_last=False):
        correct += (model(images).argmax(1) == labels).sum().item()
        seen += len(labels)
    print(f"Test accuracy: {correct / seen:.2%} of {seen:,} images")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, default="/usr/share/datasets/fashion-mnist", help="the four .gz files")
    parser.add_argument("--epochs", type=int, default=2)
    options = parser.parse_args()
    torch.manual_seed(0)
    try:
        store_once(options.source)
    except FileNotFoundError as error:
        parser.error(f"{error.filename} is missing; install dataset-fashion-mnist, or name its folder with --source")
    evaluate(train(options.epochs))
