"""Every family with every code on Shakespeare, for docs/reference/models/families.md.

    python scripts/benchmarks/families.py DATA RUNS

A model that RUNS does not hold yet is trained first.
"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from parts import create_parser, to_markdown

import bitfold
from bitfold import configs
from bitfold.evaluation import plots
from bitfold.evaluation.baselines import list_byte_baselines, run_baselines
from bitfold.evaluation.comparison import Entry, compare_entries
from bitfold.evaluation.measure import measure_codec
from bitfold.evaluation.round_trip import Result
from bitfold.training.run import train

DOCS = Path(__file__).parents[2] / "docs"
MARK = "<!-- measured -->"  # Stands before and after the page's table.
ROW = 8  # The VAE codes rows of this many bytes, so every model gets a multiple of it.
RUNS = {
    "markov": "experiment=markov",
    "hmm/0": "experiment=hmm seed=0",
    "hmm/1": "experiment=hmm seed=1",
    "gru": "experiment=gru trainer.max_steps=2200",
    "text": "experiment=text trainer.max_steps=1000",
    "vae": "experiment=vae model.likelihood=categorical model.neighbours=0 model.features=16 "
    "model.latent_size=8 model.width=128 model.head_sizes=[32] trainer.max_steps=3000",
}


def read_rows(path: Path) -> np.ndarray:
    """A file as rows of bytes, without what is left over."""
    text = np.fromfile(path, np.uint8)
    return text[: len(text) // ROW * ROW].reshape(-1, ROW)


def train_missing(name: str, data: Path, runs: Path) -> Path:
    """The model file of one run."""
    if not (model := runs / name / "model.safetensors").exists():
        paths = {split: data / f"{split}.txt" for split in ("train", "val")}
        if name == "vae":
            for split, path in paths.items():
                paths[split] = runs / f"{split}.npy"
                np.save(paths[split], read_rows(path))
        splits = [f"data.{split}={path}" for split, path in paths.items()]
        train(configs.compose("train", [*RUNS[name].split(), *splits, f"run_dir={model.parent}"]))
    return model


def measure_per_core(result: Result) -> Result:
    """Speeds by CPU time, which other work on the machine changes least."""
    return replace(
        result, encode_seconds=result.encode_cpu_seconds, decode_seconds=result.decode_cpu_seconds
    )


def main() -> None:
    """Train what is missing, measure, and rewrite the page's table and plot."""
    parser = create_parser(__doc__)
    parser.add_argument("runs", type=Path)
    arguments = parser.parse_args()
    data = arguments.data / "shakespeare"
    paths = [train_missing(name, data, arguments.runs) for name in RUNS]
    rows, entries = read_rows(data / "test.txt"), []
    baselines = [
        measure_per_core(result)
        for result in run_baselines(list_byte_baselines(), [rows.tobytes()])
    ]
    for path in paths:
        codec = bitfold.load(path, threads=1)
        test = rows.tobytes() if codec.adapter.codes_bytes else rows
        for coder in codec.engine.coders:
            report = measure_codec(codec, [test], coder=coder).report
            report = replace(
                report, result=measure_per_core(report.result), baselines=baselines, unit="byte"
            )
            entries.append(Entry(str(path), codec.file, report))
    comparison = compare_entries(entries, raw_bits_per_symbol=8)
    table, page = to_markdown(comparison.to_table()), DOCS / "reference/models/families.md"
    before, _, after = page.read_text("utf-8").split(MARK)
    page.write_text(f"{before}{MARK}\n{table}\n{MARK}{after}", "utf-8")
    (DOCS / "images" / "families.png").write_bytes(plots.to_bytes(comparison.to_figure()))
    print(table)


if __name__ == "__main__":
    main()
