"""Time every feature through every interface, small and large, cold and warm, beside its peers.

Its shapes are in no other benchmark. A ratio is the fastest peer's time over jreg's.
"""

import argparse
import contextlib
import os
import sys
import tempfile
import warnings

import cases_commands
import cases_functions
import cases_training
import timing

CASES = cases_training.CASES | cases_functions.CASES | cases_commands.CASES


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("only", nargs="*", help="parts of the names of the cases to run")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument(
        "--sizes", nargs="+", choices=["small", "large"], default=["small", "large"]
    )
    parser.add_argument("--tables", metavar="PYTHON", help="an interpreter with CatBoost")
    options = parser.parse_args()
    if options.tables:
        os.environ[cases_commands.PEER_PYTHON] = os.path.abspath(options.tables)
    warnings.simplefilter("ignore")
    os.environ["PYTHONWARNINGS"] = "ignore"
    print(timing.machine("torch", "scikit-learn", "spams-bin", "foolbox"), end="\n\n")
    rows = []
    for name, case in CASES.items():
        if options.only and not any(part in name for part in options.only):
            continue
        for size in options.sizes:
            with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
                times = timing.race(case(size == "large"), options.rounds, least=0.1)
            ours, cells = times.pop("jreg"), ["-"] * 3
            if times:
                peer = min(times, key=lambda name: times[name].warm)
                cold = min(time.cold for time in times.values()) / ours.cold
                cells = [peer, f"{times[peer].warm / ours.warm:.2f}x", f"{cold:.2g}x"]
            rows.append([name, size, f"{ours.warm:.3g}", f"{ours.cold:.1f}", *cells])
            print(*rows[-1], sep=" | ", file=sys.stderr, flush=True)
    header = ["Feature", "Size", "Warm, s", "Cold, s", "Fastest peer", "Ratio, warm", "Ratio, cold"]
    timing.print_table(header, rows)


if __name__ == "__main__":
    main()
