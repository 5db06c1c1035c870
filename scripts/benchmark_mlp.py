"""Time `jreg.fit` on populations of MLPs, beside its peers, in one run.

python scripts/benchmark_mlp.py peers    three shapes, against JAX, PyTorch and scikit-learn
python scripts/benchmark_mlp.py gpu      populations that fill a GPU, against JAX and PyTorch
python scripts/benchmark_mlp.py sizes    1 to 1,000 members, against plain JAX
"""

import argparse
import statistics

import mlp_peers
import timing
from mlp_peers import Task

SHAPES = [
    Task((16, 64, 64, 26), members=64, batch_size=64, steps=250),
    Task((54, 256, 256, 7), members=16, batch_size=128, steps=250),
    Task((784, 256, 256, 10), members=16, batch_size=128, steps=200),
]
SIZES = [
    *(Task((4, 8, 3), n, batch_size=16, steps=50, epochs=20) for n in (1, 3, 30, 1000)),
    *(Task((16, 64, 64, 26), n, batch_size=64, steps=100, epochs=5) for n in (1, 3, 30, 1000)),
    *(Task((100, 128, 1000), n, batch_size=32, steps=100, epochs=5) for n in (1, 3, 30)),
    *(Task((784, 256, 256, 10), n, batch_size=128, steps=100) for n in (1, 3, 30)),
    *(Task((300, 1024, 1024, 5), n, batch_size=512, steps=10) for n in (1, 3)),
]
FOR_A_GPU = [
    task._replace(members=members, epochs=10)
    for task in SHAPES
    for members in (task.members, task.members * 32)
]
STUDIES = {"peers": SHAPES, "gpu": FOR_A_GPU, "sizes": SIZES}
PEERS = {
    "plain JAX": mlp_peers.with_plain_jax,
    "batched PyTorch": mlp_peers.with_batched_torch,
    "torch.func.vmap": mlp_peers.with_torch_vmap,
    "scikit-learn": mlp_peers.with_scikit_learn,
}


def compare(tasks: list[Task], peers: list[str], rounds: int) -> None:
    contenders = {"jreg": mlp_peers.with_jreg, **{name: PEERS[name] for name in peers}}
    peak, results, rows, ratios = timing.peak_flops(), [], [], []
    for task in tasks:
        results.append(timing.race({name: make(task) for name, make in contenders.items()}, rounds))
        peak = max(peak, timing.peak_flops())
    for task, times in zip(tasks, results, strict=True):
        ours = times["jreg"]
        ratios.append([times[name].warm / ours.warm for name in peers])
        rows.append(
            [
                task.name,
                task.members,
                f"{ours.warm:.3f}",
                *(
                    f"{times[n].warm:.3f} ({r:.2f}x)"
                    for n, r in zip(peers, ratios[-1], strict=True)
                ),
                f"{task.flops / ours.warm / peak:.0%}",
                f"{ours.cold:.1f} / {times[peers[0]].cold:.1f}",
            ]
        )
    header = ["network", "members", "jreg, s", *peers, "share of peak", f"cold: jreg / {peers[0]}"]
    timing.print_table(header, rows)
    for name, column in zip(peers, zip(*ratios, strict=True), strict=True):
        mean = statistics.geometric_mean(column)
        print(f"{name}: geometric mean {mean:.2f}x, least {min(column):.2f}x")
    print(f"Matrix-product peak: {peak / 1e9:.0f} GFLOP/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=STUDIES)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--jax-only", action="store_true", help="leave out the other libraries")
    parser.add_argument("--scale", type=int, default=1, help="multiplies the numbers of members")
    options = parser.parse_args()
    alone = options.jax_only or options.study == "sizes"
    print(timing.machine(*(() if alone else ("torch", "scikit-learn"))), end="\n\n")
    tasks = [task._replace(members=task.members * options.scale) for task in STUDIES[options.study]]
    left_out = "scikit-learn" if options.study == "gpu" else "torch.func.vmap"
    peers = [name for name in PEERS if name != left_out]
    compare(tasks, ["plain JAX"] if alone else peers, options.rounds)
