"""The networks that the benchmarks attack, in Flax and with the same weights in PyTorch."""

import itertools
from typing import Any

import flax.linen as nn
import jax
import numpy as np


class Pooled(nn.Module):
    """Two 3×3 convolutions with 2×2 pooling, then 100 units."""

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for channels in (32, 64):
            x = nn.relu(nn.max_pool(nn.Conv(channels, (3, 3))(x), (2, 2), (2, 2)))
        return nn.Dense(10)(nn.relu(nn.Dense(100, name="hidden")(x.reshape(len(x), -1))))


def in_torch(variables: Any, channels_last: bool = True) -> Any:
    """That, Wong's network or an MLP, for images [row, channel, height, width]."""
    import torch

    class Flatten(torch.nn.Module):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            return x.permute(0, 2, 3, 1).flatten(1)

    params, model = jax.tree.map(np.array, variables["params"]), torch.nn.Sequential()
    convolutions = [params[name] for name in sorted(params) if name.startswith("Conv")]
    dense = [params[name] for name in ("hidden", *sorted(params)) if name in params]
    dense = list({id(layer): layer for layer in dense if layer["kernel"].ndim == 2}.values())
    for layer in convolutions:
        size, _, inputs, outputs = layer["kernel"].shape
        model.append(torch.nn.Conv2d(inputs, outputs, size, stride=size - 2, padding=1))
        model.extend([torch.nn.MaxPool2d(2)] * (size == 3) + [torch.nn.ReLU(inplace=True)])
    model.append(Flatten())
    for layer in dense:
        model.extend([torch.nn.Linear(*layer["kernel"].shape), torch.nn.ReLU(inplace=True)])
    kernels = [layer["kernel"].transpose(3, 2, 0, 1) for layer in convolutions]
    kernels += [layer["kernel"].T for layer in dense]
    biases = [layer["bias"] for layer in (*convolutions, *dense)]
    values = itertools.chain(*zip(kernels, biases, strict=True))
    for parameter, value in zip(model.parameters(), values, strict=True):
        parameter.data.copy_(torch.from_numpy(value))
    return model[:-1].to(
        memory_format=torch.channels_last if channels_last else torch.contiguous_format
    )


def as_tensor(x: np.ndarray, channels_last: bool = True) -> Any:
    import torch

    tensor = torch.from_numpy(np.array(x)).permute(0, 3, 1, 2)
    return tensor if channels_last else tensor.contiguous()
