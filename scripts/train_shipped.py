"""Train the text model that ships in the package. Its card is shipped/text-1.md.

    pip install unearth
    python scripts/train_shipped.py NOVELS WORK [OVERRIDE ...]

NOVELS is the directory of training novels. WORK takes the downloads, the corpus, the run and the
result, text.safetensors. Overrides are those of `bitfold train`.
"""

import argparse
import fnmatch
import json
import random
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

KB = 1000
TRAINING = ["experiment=text", "trainer.max_steps=40000"]

# From each source distribution: files whose path matches a pattern, up to a number of kilobytes.
SOURCES = {
    "botocore==1.38.0": {
        "botocore/data/*.json": 1500,
        "tests/unit/*.json": 700,
        "tests/*.xml": 300,
    },
    "django==5.2": {
        "docs/*.txt": 3500,
        "django/*.py": 1500,
        "django/*.po": 3500,
        "django/*.html": 150,
        "django/*.css": 80,
        "django/contrib/admin/static/admin/js/*.js": 120,
        "tests/*.json": 150,
    },
    "fastapi==0.109.2": {
        "docs/en/*.md": 900,
        "docs/[!e]*.md": 2900,
        "docs/es/*.md": 100,
        "*.yml": 150,
    },
    "jpype1==1.5.2": {"doc/*.rst": 400, "*.java": 350, "native/*.cpp": 500},
    "jupyterlab==4.4.1": {
        "CHANGELOG.md": 300,
        "docs/*.rst": 500,
        "galata/*.ts": 650,
        "galata/*.ipynb": 150,
        "jupyterlab/staging/*.lock": 300,
        "jupyterlab/schemas/*.json": 200,
        "jupyterlab/static/jlab_core.*.js": 400,
    },
    "numpy==2.2.5": {
        "doc/source/*.rst": 1200,
        "numpy/_core/src/multiarray/*.c": 1500,
        "numpy/_core/include/numpy/n*.h": 200,
        "numpy/_core/tests/data/*.csv": 250,
        "numpy/lib/*.py": 600,
        "numpy/f2py/*.f90": 40,
        "tools/*.sh": 20,
    },
    "py4j==0.10.9.9": {"py4j-java/javadoc/*.html": 400},
    "pyarrow==20.0.0": {"pyarrow/src/*.cc": 400, "cmake_modules/*.cmake": 200},
    "pybind11==2.13.6": {"pybind11/include/*.h": 750},
    "ruff==0.11.8": {"crates/ruff_linter/*.rs": 1200, "crates/*.snap": 300, "Cargo.lock": 100},
    "scikit-learn==1.6.1": {"doc/modules/*.rst": 1000, "sklearn/*.py": 600},
    "sphinx==8.2.3": {"doc/*.rst": 700, "sphinx/locale/*.po": 1200, "sphinx/texinputs/*.sty": 200},
    "sqlalchemy==2.0.40": {"doc/build/*.rst": 1200, "doc/core/*.html": 600, "test/sql/*.py": 400},
    "sympy==1.14.0": {"doc/src/*.rst": 600, "doc/src/*.svg": 200},
    "wandb==0.19.11": {"core/internal/*.go": 1000},
    "zstandard==0.23.0": {"zstd/*.c": 700},
}
_BUNDLED = re.compile(r"(^|/)(vendor|vendored|externals)[/-]")  # Other projects' code and terms.
_TRANSLATION = re.compile(rb'^msgstr(?:\[0\])? ((?:".*"\n)+)', re.MULTILINE)


def download_package(requirement: str, directory: Path) -> Path:
    """A source distribution. It is never built or run."""
    command = [sys.executable, "-m", "unearth", "--no-binary", "--download", directory, requirement]
    return directory / Path(json.loads(subprocess.check_output(command))["local_path"]).name


def read_archive(path: Path, patterns: list[str]) -> dict[str, bytes]:
    """The project's own files that match a pattern, by their path below the top directory."""
    files = {}
    with tarfile.open(path) as archive:
        for member in archive:
            name = member.name.partition("/")[2]
            expected = any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
            if expected and member.isfile() and not _BUNDLED.search(name):
                content = archive.extractfile(member).read()
                files[name] = extract_translations(content) if name.endswith(".po") else content
    return files


def extract_translations(catalogue: bytes) -> bytes:
    """The translated messages of a gettext catalogue, one a line."""
    messages = (
        b"".join(line[1:-1] for line in quoted.splitlines())
        for quoted in _TRANSLATION.findall(catalogue)[1:]  # The first is the catalogue's header.
    )
    return b"".join(message + b"\n" for message in messages if message)


def sample_files(files: dict[str, bytes], pattern: str, size: int) -> bytes:
    """Up to `size` bytes of the matching files, drawn at random and joined in order of name."""
    names = sorted(name for name in files if fnmatch.fnmatchcase(name, pattern))
    chosen = {}
    for name in random.Random(0).sample(names, len(names)):
        chosen[name] = files[name][:size]
        size -= len(chosen[name])
    return b"".join(chosen[name] for name in sorted(chosen))


def build_corpus(novels: Path, work: Path) -> Path:
    """The directory to train on."""
    corpus, archives = work / "corpus", work / "archives"
    shutil.copytree(novels, corpus / "novels", dirs_exist_ok=True)
    archives.mkdir(exist_ok=True)
    for requirement, fractions in SOURCES.items():
        files = read_archive(download_package(requirement, archives), list(fractions))
        for number, (pattern, kilobytes) in enumerate(fractions.items()):
            text = sample_files(files, pattern, kilobytes * KB)
            print(f"{requirement} {pattern}: {len(text) // KB} KB")
            (corpus / f"{requirement.partition('=')[0]}-{number}.txt").write_bytes(text)
    return corpus


def main() -> None:
    """Build the corpus, train, and export without the float weights."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("novels", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("overrides", nargs="*")
    arguments = parser.parse_args()
    corpus, run = build_corpus(arguments.novels, arguments.work), arguments.work / "run"
    for words in (
        ["train", *TRAINING, f"data.train={corpus}", f"run_dir={run}", *arguments.overrides],
        ["export", run / "model.safetensors", "--strip", "-o", arguments.work / "text.safetensors"],
    ):
        subprocess.run(["bitfold", *words], check=True)


if __name__ == "__main__":
    main()
