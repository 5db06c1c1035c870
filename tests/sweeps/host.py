"""One of two hosts, each with two devices: python -m tests.sweeps.host INDEX PORT FOLDER."""

import functools
import sys
from pathlib import Path

import jax
from jaxlib import _jax

from jreg.training import plan, tiles

index, address, folder = int(sys.argv[1]), f"127.0.0.1:{sys.argv[2]}", Path(sys.argv[3])
# JAX has no setting for where its CPU collectives listen, and would take the host's own name.
_jax.make_gloo_tcp_collectives = functools.partial(
    _jax.make_gloo_tcp_collectives, hostname="127.0.0.1"
)
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)

from tests.sweeps.common import sweep  # noqa: E402

used, advance = set(), tiles.Job.advance


def watched(job, tile):
    found = advance(job, tile)
    (device,) = found[0].state.tracker.epoch.devices()
    used.update((device, member) for member in tile.members.tolist() if member >= 0)
    return found


plan.choose, tiles.Job.advance = lambda *_: plan.Plan((2,), 2, 1), watched
run = sweep(4, out=folder / "shared")
run.save(folder / str(index), report=False)
assert {device for device, _ in used} == set(jax.local_devices())
assert {member for _, member in used} == set(range(index, 8, 2))
