"""A population of MLPs, trained by jreg and by its peers.

Each contender takes a task and returns a function that trains it from scratch: Adam, ReLU,
dropout, float32, and a batch order of its own for every member.
"""

import functools
import itertools
import warnings
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jreg
from jreg import losses, models, optim, parallel

RATE, DROPOUT = 1e-3, 0.2


class Task(NamedTuple):
    widths: tuple[int, ...]
    members: int
    batch_size: int
    steps: int  # per epoch
    epochs: int = 3

    @property
    def name(self) -> str:
        return "-".join(map(str, self.widths))

    @property
    def flops(self) -> float:
        """Its matrix arithmetic: three products per layer, but two in the first."""
        sizes = [a * b for a, b in itertools.pairwise(self.widths)]
        rows = self.members * self.epochs * self.steps * self.batch_size
        return 2.0 * rows * (3 * sum(sizes) - sizes[0])


@functools.lru_cache(maxsize=1)
def data(task: Task) -> tuple[np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((task.steps * task.batch_size, task.widths[0]), np.float32)
    return x, (x @ rng.standard_normal((task.widths[0], task.widths[-1]))).argmax(1)


def with_jreg(task: Task) -> Callable[[], Any]:
    def recipe(h: Mapping[str, Any]) -> jreg.Recipe:
        model = models.MLP(hidden=task.widths[1:-1], outputs=task.widths[-1], dropout=h["dropout"])
        return jreg.Recipe(model=model, loss=losses.cross_entropy, optimizer=optim.adam(h["lr"]))

    x, y = data(task)
    members = jreg.population([{"lr": RATE, "dropout": DROPOUT}], seeds=task.members)
    return lambda: jreg.fit(recipe, members, x, y, epochs=task.epochs, batch_size=task.batch_size)


def with_plain_jax(task: Task) -> Callable[[], Any]:
    """`jit(vmap(scan(step)))`, with Bernoulli masks. The data is on the device beforehand."""
    x, y = jax.device_put(data(task))
    optimizer = optax.adam(RATE)

    def start(key: jax.Array) -> Any:
        shapes = list(itertools.pairwise(task.widths))
        params = [
            (jax.random.normal(key, shape) / shape[0] ** 0.5, jnp.zeros(shape[1]))
            for key, shape in zip(jax.random.split(key, len(shapes)), shapes, strict=True)
        ]
        return params, optimizer.init(params), key

    def loss(params: Any, x: jax.Array, y: jax.Array, key: jax.Array) -> jax.Array:
        for layer, (kernel, bias) in enumerate(params[:-1]):
            x = jax.nn.relu(x @ kernel + bias)
            kept = jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - DROPOUT, x.shape)
            x = jnp.where(kept, x / (1 - DROPOUT), 0)
        logits = x @ params[-1][0] + params[-1][1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean()

    def epoch(state: Any, order: jax.Array, x: jax.Array, y: jax.Array) -> Any:
        def step(state: Any, rows: jax.Array) -> Any:
            params, moments, key = state
            key, own = jax.random.split(key)
            value, grads = jax.value_and_grad(loss)(params, x[rows], y[rows], own)
            updates, moments = optimizer.update(grads, moments)
            return (optax.apply_updates(params, updates), moments, key), value

        return jax.lax.scan(step, state, order)

    start_all = jax.jit(jax.vmap(start))
    epoch_all = jax.jit(jax.vmap(epoch, (0, 0, None, None)), donate_argnums=0)

    def train() -> Any:
        state = start_all(jax.random.split(jax.random.key(0), task.members))
        for order in _orders(task):
            state, _ = epoch_all(state, order.astype(np.int32), x, y)
        return jax.block_until_ready(state)

    return train


def with_batched_torch(task: Task) -> Callable[[], Any]:
    """`baddbmm` over the members, with fused Adam."""
    import torch
    from torch.nn import functional

    device = "cpu" if parallel.on_cpu() else "cuda"
    torch.backends.cuda.matmul.allow_tf32 = True  # as JAX does on a GPU
    x, y = (torch.from_numpy(array).to(device) for array in data(task))

    def train() -> Any:
        layers = [
            (
                torch.randn(task.members, a, b, device=device) / a**0.5,
                torch.zeros(task.members, 1, b, device=device),
            )
            for a, b in itertools.pairwise(task.widths)
        ]
        layers = [[part.requires_grad_() for part in layer] for layer in layers]
        optimizer = torch.optim.Adam(itertools.chain(*layers), RATE, fused=True)
        for order in _orders(task, for_torch=True):
            for rows in torch.as_tensor(order).unbind(1):
                h = x[rows]
                for kernel, bias in layers[:-1]:
                    h = functional.dropout(torch.baddbmm(bias, h, kernel).relu_(), DROPOUT)
                logits = torch.baddbmm(layers[-1][1], h, layers[-1][0])
                loss = functional.cross_entropy(logits.flatten(0, 1), y[rows].flatten())
                optimizer.zero_grad()
                (loss * task.members).backward()
                optimizer.step()
        return loss.item()

    return train


def with_torch_vmap(task: Task) -> Callable[[], Any]:
    """`torch.func.vmap` over stacked modules, with one backward pass and fused Adam."""
    import torch
    from torch import func, nn

    device = "cpu" if parallel.on_cpu() else "cuda"
    torch.backends.cuda.matmul.allow_tf32 = True
    x, y = (torch.from_numpy(array).to(device) for array in data(task))
    layers = [
        layer
        for a, b in itertools.pairwise(task.widths)
        for layer in (nn.Linear(a, b, device="meta"), nn.ReLU(), nn.Dropout(DROPOUT))
    ]
    model = nn.Sequential(*layers[:-2])

    @functools.partial(func.vmap, randomness="different")
    def losses_of(params: Any, x: Any, y: Any) -> Any:
        return nn.functional.cross_entropy(func.functional_call(model, params, x), y)

    def train() -> Any:
        params = {
            name: (torch.randn(task.members, *part.shape, device=device) / part.shape[-1] ** 0.5)
            for name, part in model.named_parameters()
        }
        optimizer = torch.optim.Adam(
            [p.requires_grad_() for p in params.values()], RATE, fused=True
        )
        for order in _orders(task, for_torch=True):
            for rows in torch.as_tensor(order).unbind(1):
                loss = losses_of(params, x[rows], y[rows]).sum()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        return loss.item()

    return train


def with_scikit_learn(task: Task) -> Callable[[], Any]:
    """A process per core. It has no dropout, so it does less work than the others."""
    from sklearn.ensemble import BaggingClassifier
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.neural_network import MLPClassifier

    warnings.simplefilter("ignore", ConvergenceWarning)
    x, y = data(task)
    member = MLPClassifier(
        task.widths[1:-1], alpha=0, batch_size=task.batch_size, max_iter=task.epochs
    )
    bag = BaggingClassifier(member, task.members, bootstrap=False, n_jobs=parallel.cores())
    return lambda: bag.fit(x, y)


def _orders(task: Task, for_torch: bool = False) -> Any:
    """Each epoch's rows, as [member, step, row], shuffled by whatever does it soonest here."""
    rng, rows = np.random.default_rng(0), task.steps * task.batch_size
    for epoch in range(task.epochs):
        if parallel.on_cpu():
            orders = np.stack([rng.permutation(rows) for _ in range(task.members)])
        elif for_torch:
            import torch

            orders = torch.rand(task.members, rows, device="cuda").argsort(1)
        else:
            orders = _shuffled(epoch, task.members, rows)
        yield orders.reshape(task.members, task.steps, task.batch_size)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _shuffled(seed: int, members: int, rows: int) -> jax.Array:
    return jax.random.bits(jax.random.key(seed), (members, rows)).argsort(1)
