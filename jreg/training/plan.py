"""How to run a group of members on the local devices. It changes the speed, never the result."""

import math
from typing import Any, NamedTuple

from jreg import parallel
from jreg.training import tracing
from jreg.training.epoch import Epoch

# Work is counted in elements: the sizes of all the values that a step computes, before fusion.
_CPU_TILE_ELEMENTS = 10_000_000  # a wider tile falls out of cache; a narrower one waits on dispatch
_CPU_TILE_BYTES = 64 << 20  # binds on long data, where each member holds its row numbers
_CPU_MAX_WIDTH = 64
_CPU_DISPATCH_ELEMENTS = 100_000
_CPU_ELEMENTS_PER_CALL = 2e9  # about 0.2 s, so that progress shows and Ctrl-C answers
_ACCELERATOR_ELEMENTS_PER_CALL = 2e11
_ACCELERATOR_LAUNCH_ELEMENTS = 5e7  # a step of fewer takes as long as its kernels do to launch
_MAX_EPOCHS_PER_CALL = 256
_MAX_OVERRUN = 10  # an epoch that takes more calls' time than this is split, so Ctrl-C is prompt
_PRODUCTS_PER_ELEMENT = 8  # multiplications in a matrix product that take as long as one element


class Plan(NamedTuple):
    """Members train in tiles: a tile is one `vmap`, and each thread runs one tile at a time."""

    widths: tuple[int, ...]  # widest first; the rest are for when few members are left
    threads: int
    epochs_per_call: int  # 0: Python drives the epoch, `steps_per_call` at a time
    crowded: bool = False  # whether the widest tiles keep every core busy by themselves
    ragged: bool = True  # whether members may end at different times, even if none diverges
    steps_per_call: int = 1

    @property
    def sure_widths(self) -> tuple[int, ...]:
        """The widths that are worth compiling before the training."""
        return self.widths if self.ragged else self.widths[:1]

    @property
    def programs(self) -> int:
        """How many it compiles for a device."""
        return 1 + len(self.sure_widths) * (1 if self.epochs_per_call else 3)

    def width_for(self, members: int) -> int:
        """The tile width that is quickest for this many members."""
        for width, narrower in zip(self.widths, self.widths[1:], strict=False):
            # Narrow tiles cost more per member: about 1 + width / 10 times as much at width 1.
            if members > max(narrower, width / (1 + width / narrower / 10)):
                return width
        return self.widths[-1]


def choose(epoch: Epoch, members: int, member_bytes: int) -> Plan:
    """The plan for `members` that each hold `member_bytes` between steps."""
    elements, devices = cost(epoch), len(parallel.devices())
    if parallel.on_cpu():
        threads, budget = max(parallel.cores(), devices), _CPU_ELEMENTS_PER_CALL
        if epoch.update.convolves_slowly:  # ten times more so in a loop
            return Plan((1,), threads, 0)
        most = min(_CPU_TILE_ELEMENTS // elements, _CPU_TILE_BYTES // member_bytes, _CPU_MAX_WIDTH)
        # Under vmap, LAPACK waits for XLA's threads, and with a tile on each, none ever comes.
        # Convolutions become grouped ones, which are slow.
        alone = epoch.update.factorizes or epoch.update.convolves
        width = _even_width(members, 1 if alone else most, threads)
        # Pairs repay their compilation only where a step is mostly dispatch.
        worthwhile = width > (1 if elements < _CPU_DISPATCH_ELEMENTS else 2)
        widths: tuple[int, ...] = (width, 1) if worthwhile else (1,)
    else:
        threads, budget = devices, _ACCELERATOR_ELEMENTS_PER_CALL
        width = _even_width(members, _free_bytes() // (3 * member_bytes + 4 * elements), threads)
        widths = (width,)
        while len(widths) < 3 and widths[-1] > max(1, _ACCELERATOR_LAUNCH_ELEMENTS / elements):
            widths += (math.ceil(widths[-1] / 4),)
    products = tracing.remember((_count_products, epoch.update), lambda: _count_products(epoch))
    floor = _CPU_DISPATCH_ELEMENTS if parallel.on_cpu() else _ACCELERATOR_LAUNCH_ELEMENTS
    steps = budget / max(max(elements, products / _PRODUCTS_PER_ELEMENT) * widths[0], floor)
    epochs, crowded = steps / epoch.layout.steps, members >= threads
    if epochs * _MAX_OVERRUN < 1:
        return Plan(widths, threads, 0, crowded, steps_per_call=max(int(steps), 1))
    return Plan(widths, threads, int(min(max(epochs, 1), _MAX_EPOCHS_PER_CALL)), crowded)


def cost(epoch: Epoch) -> int:
    """The elements that a step computes."""
    return tracing.remember((_cost, epoch.update), lambda: _cost(epoch.update))


def _even_width(members: int, most: int, threads: int) -> int:
    """The widest tile up to `most` that gives every thread the same number of tiles."""
    rounds = math.ceil(members / (max(most, 1) * threads))
    return math.ceil(members / (rounds * threads))


def _free_bytes() -> int:
    """The device's memory, less a margin and what is in use, in steps so that plans repeat."""
    limit, used = parallel.device_memory()
    return (limit - used) // (limit // 8) * (limit // 8)


def _cost(step: tracing.Frozen) -> int:
    return 1 + sum(
        repeats * getattr(out.aval, "size", 0)
        for equation, repeats in step.equations()
        for out in equation.outvars
    )


def _count_products(epoch: Epoch) -> int:
    """The multiplications in a step's matrix products and convolutions."""

    def count(equation: Any) -> int:
        numbers, (left, right) = equation.params["dimension_numbers"], equation.invars
        if equation.primitive.name == "dot_general":
            depth = math.prod(left.aval.shape[axis] for axis in numbers[0][0])
        else:
            depth = math.prod(right.aval.shape[axis] for axis in numbers.rhs_spec[1:])
        return equation.outvars[0].aval.size * depth

    names = "dot_general", "conv_general_dilated"
    equations = epoch.update.equations()
    return sum(repeats * count(eqn) for eqn, repeats in equations if eqn.primitive.name in names)
