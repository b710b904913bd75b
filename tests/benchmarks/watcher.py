"""What the watcher adds to a training step, at its default interval.

python tests/benchmarks/watcher.py

The watcher's calls are timed inside the loop, since the difference between two loops would be lost in noise.
"""

import time

import torch
from torch import nn

from layerlag.probes import Watcher

STEPS = 300


def convolutional() -> tuple[nn.Module, torch.Tensor]:
    blocks = [(nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(*(layer for block in blocks for layer in block)), torch.randn(8, 32, 16, 16)


def many_small_tensors() -> tuple[nn.Module, torch.Tensor]:
    return nn.Sequential(*(nn.Linear(8, 8) for _ in range(50))), torch.randn(1, 8)


def few_large_tensors() -> tuple[nn.Module, torch.Tensor]:
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(4))), torch.randn(1, 1024)


def overhead(model: nn.Module, batch: torch.Tensor) -> float:
    optimizer = torch.optim.Adam(model.parameters())
    watcher = Watcher(model, optimizer)
    training = watching = 0.0
    for _ in range(STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        model(batch).sin().mean().backward()
        optimizer.step()
        stepped = time.perf_counter()
        watcher.step()
        training += stepped - start
        watching += time.perf_counter() - stepped
    return watching / training


def main() -> None:
    torch.manual_seed(0)
    torch.set_num_threads(1)
    for build in (convolutional, many_small_tensors, few_large_tensors):
        print(
            f"{build.__name__.replace('_', ' ')}: the watcher adds {overhead(*build()):.2%} (goal: under 2%)"
        )


if __name__ == "__main__":
    main()
