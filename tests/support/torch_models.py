"""Small torch modules. Import this only after `require("torch")`."""

import torch
from torch import nn

DECAYED = [0, 1, 2, 3, 9]


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width)
        self.relu = nn.ReLU(inplace=True)
        self.project = nn.Conv2d(width, width, 1)

    def forward(self, x):
        return self.relu(x + self.project(self.relu(self.bn(self.conv(x)))))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 16, 3)
        self.blocks = nn.ModuleList([Block(16), Block(16)])
        self.dropout, self.head = nn.Dropout(), nn.Linear(16, 4)

    def forward(self, image, gain=1.0):
        x = self.stem(image)
        for block in self.blocks:
            x = block(x)
        return {"logits": self.head(self.dropout(x.mean((2, 3)))) * gain}


def healthy():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return Net()


def decayed(gamma=1e-39):
    net = healthy()
    net.blocks[1].bn.weight.data[DECAYED] = gamma
    return net


def noisy_factory():
    print("building")
    return Net()


def image(size=16, seed=0):
    return torch.randn(1, 3, size, size, generator=torch.Generator().manual_seed(seed))


def bits(state):
    """A state dict, in a form that compares exactly."""
    return {name: tensor.numpy().tobytes() for name, tensor in state.items()}


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)
