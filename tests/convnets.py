"""Tiny convolutional networks, one for each structure that a rewrite could get wrong."""

import torch
import torch.nn.functional as F
from torch import nn

import qpass


def images(count=4, size=(12, 12), channels=3):
    return torch.randn(count, channels, *size)


def randomized(model):
    """A fresh batch norm's ones and zeros hide every fault of folding. Some of these gains are negative."""
    with torch.no_grad():
        for norm in model.modules():
            if isinstance(norm, nn.BatchNorm1d | nn.BatchNorm2d):
                norm.running_mean.normal_(0, 0.2)
                norm.running_var.uniform_(0.1, 0.6)
                if norm.affine:
                    norm.weight.uniform_(0.2, 1.5).mul_(torch.randn_like(norm.weight).sign())
                    norm.bias.normal_(0, 0.3)
    return model.eval()


def quantize(model, recipe="w8a8-static", like=None, **options):
    shape = (3, 12, 12) if like is None else like.shape[1:]
    options = {"calibration": [torch.randn(16, *shape) for _ in range(2)], "target": "onnx", **options}
    return qpass.quantize(model, recipe, **options)


def unit(inputs, outputs, kernel=3, activation=None, **options):
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), *([] if activation is None else [activation]))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.first = unit(inputs, outputs, activation=nn.ReLU(inplace=True), stride=stride)
        self.second = unit(outputs, outputs)
        self.shortcut = nn.Identity() if inputs == outputs else unit(inputs, outputs, 1, stride=stride)

    def forward(self, x):
        result = self.second(self.first(x))
        result += self.shortcut(x)
        return result.relu_()


def resnet():
    stem = unit(3, 8, activation=nn.ReLU()), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(16, 10)
    return randomized(nn.Sequential(*stem, Residual(8, 8), Residual(8, 16, 2), *head))


class Mobile(nn.Module):
    """ReLU6, a depthwise convolution, a sum with no ReLU, an average pool, and a flattening of several positions."""

    def __init__(self):
        super().__init__()
        self.stem = unit(3, 8)
        self.block = nn.Sequential(unit(8, 16, 1, nn.ReLU6()), unit(16, 16, 3, nn.ReLU6(), groups=16), unit(16, 8, 1))
        self.head = nn.Linear(8 * 9, 10)

    def forward(self, x):
        x = self.stem(x)
        x = F.avg_pool2d(x + self.block(x), 5, ceil_mode=True, count_include_pad=False)
        return self.head(x.view(x.size(0), -1))


class Tangle(nn.Module):
    """All that cannot stay in integers, or has more than one reader."""

    def __init__(self):
        super().__init__()
        self.stem, self.twice, self.last = nn.Conv2d(3, 8, 3), nn.Conv2d(8, 8, 3, padding=1), nn.Conv2d(16, 4, 1)
        self.norms = nn.ModuleList([nn.BatchNorm2d(8), nn.BatchNorm2d(8, affine=False), nn.BatchNorm2d(8)])
        self.squeeze, self.excite, self.edited = nn.Conv2d(8, 4, 1), nn.Conv2d(4, 8, 1), nn.Conv2d(8, 8, 1)

    def forward(self, x):
        early = self.stem(x)  # An output, and read by a batch norm and a sum.
        x = early + self.twice(F.relu(self.norms[0](early)))
        x = F.relu(self.norms[1](self.twice(F.silu(x))))
        gated = x * self.excite(F.relu(self.squeeze(x.mean((2, 3), keepdim=True)))).sigmoid()
        self.squeeze(gated)  # Never read.
        written = self.norms[2](self.edited(x))
        written[:, :3] *= -2
        return self.last(torch.cat([gated, self.edited(written).clamp(-0.5, 0.5)], 1)), early, x.mean((2, 3))
