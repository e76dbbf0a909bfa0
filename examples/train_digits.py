"""Train a small CNN on scikit-learn's digits twice, on PyTorch and on faltung, and compare.

    pip install ".[torch]" scikit-learn
    python examples/train_digits.py

Both runs start from the same weights and see the same batches. They differ by one line.
"""

import copy
from typing import NamedTuple

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional

import faltung.torch

EPOCHS = 8
BATCH = 50
HELD_OUT = 297  # of 1797 images, which leaves whole batches


class Run(NamedTuple):
    losses: list[float]  # the mean of each epoch
    accuracy: float  # on the images held out


def digits() -> tuple[torch.Tensor, torch.Tensor]:
    """Shuffled images (N, 1, 8, 8) in [0, 1], and their labels."""
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images = torch.tensor(data.images / 16, dtype=torch.float32).unsqueeze(1)
    return images[order], torch.tensor(data.target)[order]


def network() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.GELU(),
        nn.Conv2d(32, 32, 3, stride=2, padding=1),
        nn.GELU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> Run:
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    batches = list(zip(images[HELD_OUT:].split(BATCH), labels[HELD_OUT:].split(BATCH), strict=True))
    losses = []
    for _ in range(EPOCHS):
        total = 0.0
        for x, target in batches:
            loss = functional.cross_entropy(model(x), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            total += loss.item()
        losses.append(total / len(batches))
    with torch.no_grad():
        correct = model(images[:HELD_OUT]).argmax(1) == labels[:HELD_OUT]
    return Run(losses, correct.float().mean().item())


def main() -> tuple[Run, Run]:
    images, labels = digits()
    plain = network()
    accelerated = faltung.torch.accelerate(copy.deepcopy(plain))
    theirs, ours = train(plain, images, labels), train(accelerated, images, labels)

    print(f"{'epoch':>8} {'PyTorch':>9} {'faltung':>9}")
    for epoch, (their_loss, our_loss) in enumerate(zip(theirs.losses, ours.losses, strict=True), 1):
        print(f"{epoch:>8} {their_loss:>9.5f} {our_loss:>9.5f}")
    print(f"{'accuracy':>8} {theirs.accuracy:>9.1%} {ours.accuracy:>9.1%}")
    print(f"\nConvolution layers: {faltung.torch.report(accelerated)}")
    return theirs, ours


if __name__ == "__main__":
    main()
