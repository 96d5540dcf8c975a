"""Networks, data and loops that the further sets of labelled runs share."""

import torch
import torch.nn.functional as F
from torch import nn

from .runs import Residual, digits, images, seq, xent


class LeNet(nn.Module):
    """Functional activations, with pooling before the ReLU."""

    def __init__(self, act=F.relu):
        super().__init__()
        self.conv1, self.conv2 = nn.Conv2d(1, 12, 3, padding=1), nn.Conv2d(12, 24, 3, padding=1)
        self.fc1, self.fc2, self.act = nn.Linear(96, 48), nn.Linear(48, 10), act

    def forward(self, x):
        x = self.act(F.max_pool2d(self.conv1(x), 2))
        x = F.max_pool2d(self.act(self.conv2(x)), 2)
        return self.fc2(self.act(self.fc1(x.flatten(1))))


class Block(nn.Module):
    """One in-place ReLU module serves twice, as in torchvision."""

    def __init__(self, width):
        super().__init__()
        self.conv1, self.conv2 = (nn.Conv2d(width, width, 3, padding=1, bias=False) for _ in range(2))
        self.bn1, self.bn2, self.relu = nn.BatchNorm2d(width), nn.BatchNorm2d(width), nn.ReLU(inplace=True)

    def forward(self, x):
        return self.relu(x + self.bn2(self.conv2(self.relu(self.bn1(self.conv1(x))))))


def resnet(depth=3, width=12):
    return seq(
        stem=nn.Conv2d(1, width, 3, padding=1),
        blocks=nn.Sequential(*(Block(width) for _ in range(depth))),
        pool=nn.AdaptiveAvgPool2d(2),
        flat=nn.Flatten(),
        head=nn.Linear(4 * width, 10),
    )


def convnet(depth, act=nn.ReLU, init=None, width=8):
    layers = {}
    for i in range(depth):
        layers[f"conv{i}"], layers[f"act{i}"] = nn.Conv2d(width if i else 1, width, 3, padding=1), act()
        if init:
            init(layers[f"conv{i}"].weight)
    return seq(**layers, flat=nn.Flatten(), head=nn.Linear(64 * width, 10))


class Encoder(nn.Module):
    """torch's own transformer over the rows of a digit, with a class token."""

    def __init__(self, depth=2, d=32, **options):
        super().__init__()
        self.embed, self.head = nn.Linear(8, d), nn.Linear(d, 10)
        self.cls = nn.Parameter(torch.zeros(1, 1, d))
        self.position = nn.Parameter(0.02 * torch.randn(1, 9, d))
        self.layers = nn.Sequential(
            *(nn.TransformerEncoderLayer(d, 2, 2 * d, 0.0, batch_first=True, **options) for _ in range(depth))
        )

    def forward(self, x):
        x = torch.cat([self.cls.expand(len(x), -1, -1), self.embed(x.view(-1, 8, 8))], 1)
        return self.head(self.layers(x + self.position)[:, 0])


class Unrolled(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell, self.head = cell, nn.Linear(cell.hidden_size, 10)

    def forward(self, x):
        state = None
        for piece in x.split(self.cell.input_size, 1):
            state = self.cell(piece, state)
        return self.head(state[0] if isinstance(state, tuple) else state)


class Towers(nn.Module):
    """The two halves of a digit, each through its own tower."""

    def __init__(self, top, bottom, width):
        super().__init__()
        self.top, self.bottom, self.head = top, bottom, nn.Linear(2 * width, 10)

    def forward(self, x):
        return self.head(torch.cat([self.top(x[:, :32]), self.bottom(x[:, 32:])], 1))


def tower(depth, act, width=32):
    return nn.Sequential(*(m for i in range(depth) for m in (nn.Linear(width if i else 32, width), act())))


class Scale(nn.Module):
    def __init__(self, width, start):
        super().__init__()
        self.gamma = nn.Parameter(torch.full((width,), start))

    def forward(self, x):
        return x * self.gamma


def residual_mlp(depth, last=nn.Identity, d=32):
    blocks = [
        Residual(nn.LayerNorm(d), nn.Linear(d, 2 * d), nn.GELU(), nn.Linear(2 * d, d), last())
        for _ in range(depth)
    ]
    return seq(
        stem=nn.Linear(64, d), blocks=nn.Sequential(*blocks), norm=nn.LayerNorm(d), head=nn.Linear(d, 10)
    )


def changed(change, source=digits):
    """A data source whose batches pass through `change(step, x, y)`."""
    return lambda step: change(step, *source(step))


def as_images(change):
    return changed(change, images)


def regress(out, y):
    return F.mse_loss(out[:, 0], (y - 4.5) / 2.87)


def descend(model, opt, loss_at, steps=80, example=None, after=None):
    """The ordinary loop around any loss."""

    def loop():
        losses = []
        for step in range(steps):
            opt.zero_grad()
            loss = loss_at(step)
            loss.backward()
            opt.step()
            losses.append(loss.item())
            if after:
                after(step)
        return losses

    return model, loop, (digits()[0] if example is None else example,)


def mixed_precision(model, opt, data=digits, loss_fn=xent, steps=80, **scaler_options):
    def loop():
        scaler, losses = torch.amp.GradScaler("cpu", **scaler_options), []
        for step in range(steps):
            x, y = data(step)
            with torch.autocast("cpu", torch.float16):
                loss = loss_fn(model(x), y)
            opt.zero_grad()
            scaler.scale(loss).backward()
            scaler.step(opt)
            scaler.update()
            losses.append(loss.item())
        return losses

    return model, loop, (data(0)[0],)


def set_rate(opt, rate):
    for group in opt.param_groups:
        group["lr"] = rate
