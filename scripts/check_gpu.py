"""Checks a GPU against the CPU, and measures both. It runs from a source tree.

    python scripts/check_gpu.py [--language-model hf:HuggingFaceTB/SmolLM2-135M]

The tests marked `cuda` code the golden files and fresh ones both ways between the devices, and
train every experiment. Meanwhile each benchmark compiles its kernels. The benchmarks are then
timed one at a time, with nothing else running.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BENCHMARKS = ("gru", "transformer", "language_model", "vae", "symbols")


def parse_arguments() -> argparse.Namespace:
    """Return the command line's options."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--benchmarks", nargs="*", default=BENCHMARKS, choices=BENCHMARKS)
    parser.add_argument("--skip-tests", action="store_true")
    parser.add_argument(
        "--language-model",
        default="",
        help="hf:NAME or hf:DIRECTORY; by default, SmolLM2-135M's architecture with random weights",
    )
    return parser.parse_args()


def create_environment(directory: str) -> dict[str, str]:
    """Return an environment in which `bitfold` is this tree, whatever its directory is called."""
    Path(directory, "bitfold").symlink_to(ROOT, target_is_directory=True)
    paths = [directory, str(ROOT / "tests"), os.environ.get("PYTHONPATH")]
    return os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "OMP_NUM_THREADS": "2"}


def main() -> None:
    """Run the tests and the benchmarks. The exit status is 1 if any fails."""
    import torch

    arguments, start_time = parse_arguments(), time.perf_counter()
    if not torch.cuda.is_available():
        sys.exit("check_gpu: torch finds no CUDA GPU")
    core_count = len(os.sched_getaffinity(0))
    print(f"{torch.cuda.get_device_name()}, {core_count} cores, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as directory:
        options = {"cwd": ROOT, "env": create_environment(directory), "text": True}
        script = [sys.executable, ROOT / "scripts/benchmarks/gpu.py"]
        benchmarks = {
            name: subprocess.Popen(
                [*script, name, "--language-model", arguments.language_model, "--wait"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                **options,
            )
            for name in arguments.benchmarks
        }
        failures = []
        if not arguments.skip_tests:
            worker_count = str(max(1, core_count - len(benchmarks)))
            command = [sys.executable, "-P", "-m", "pytest", "-m", "cuda", "-n", worker_count]
            if subprocess.run([*command, "-q", "--tb=short"], check=False, **options).returncode:
                failures.append("tests")
        for process in benchmarks.values():
            process.stdout.readline()  # It has compiled, or failed.
        print("| Benchmark | GPU encode | GPU decode | CPU encode | CPU decode | First GPU call |")
        print("|---|---|---|---|---|---|", flush=True)
        for name, process in benchmarks.items():
            print(process.communicate("\n")[0], end="", flush=True)
            failures += [name] * bool(process.returncode)
    print(f"{time.perf_counter() - start_time:.0f} s in all")
    sys.exit(f"check_gpu: failed: {', '.join(failures)}" if failures else 0)


if __name__ == "__main__":
    main()
