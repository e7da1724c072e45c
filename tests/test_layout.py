"""The import rules of the layout, as docs/internals/architecture.md states them."""

import ast
import graphlib
import importlib.util
import re
import tomllib
from pathlib import Path

import pytest
from support import ROOT, run_python

# Each may import those before it. Whatever is not listed is an entry point, and comes after all.
LAYERS = [
    "errors",
    "common",
    "theory",
    "file_io",
    "models",
    "coding",
    "configs",
    "training",
    "evaluation",
]
# The same rule inside coding/. Whatever is not listed is built on these, and comes after all.
CODING_LAYERS = [
    "kernels",
    "exact",
    "device",
    "coders",
    "container",
    "engine",
    "adapters",
    "engines",
    "registry",
    "store",
]
TRAINING_LIBRARIES = {"lightning", "hydra", "omegaconf", "matplotlib"}
SETTINGS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
PACKAGES = SETTINGS["tool"]["setuptools"]["packages"]


def get_rank(location, layers=LAYERS):
    return layers.index(location) if location in layers else len(layers)


def list_imports(path, source):
    """Every module that the source names: at its top, in a function, or in a string."""
    package = ".".join(["bitfold", *path.parent.parts])
    for node in ast.walk(ast.parse(source)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                module = importlib.util.resolve_name("." * level + (module or ""), package)
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Call(ast.Attribute(attr="import_module" | "resolve_name"), [name, *_]):
                yield from re.findall(r"^f?'([\w.]+)", ast.unparse(name))


def find_violations(path, source):
    location = path.parts[0].removesuffix(".py")
    for name in list_imports(path, source):
        library, subpackage, coding_layer, *_ = f"{name}..".split(".")
        if (
            (library == "bitfold" and get_rank(subpackage) > get_rank(location))
            or (
                (library, subpackage, location) == ("bitfold", "coding", "coding")
                and get_rank(coding_layer, CODING_LAYERS)
                > get_rank(Path(path.parts[1]).stem, CODING_LAYERS)
            )
            or (library == "constriction" and location != "coding")
            or (library in TRAINING_LIBRARIES and get_rank(location) <= get_rank("coding"))
        ):
            yield f"{path}: {name}"


def read_sources():
    directories = [ROOT.joinpath(*package.split(".")[1:]) for package in PACKAGES]
    files = [file for directory in directories for file in directory.glob("*.py")]
    return {file.relative_to(ROOT): file.read_text(encoding="utf-8") for file in files}


def find_import_cycle(sources):
    """Return the modules of one import cycle, or an empty list."""
    paths = {
        ".".join(["bitfold", *path.with_suffix("").parts]).removesuffix(".__init__"): path
        for path in sources
    }
    graph = {
        module: {
            name if name in paths else name.rpartition(".")[0]
            for name in list_imports(path, sources[path])
        }
        for module, path in paths.items()
    }
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return []


def test_the_source_has_no_import_cycle():
    assert find_import_cycle(read_sources()) == []


@pytest.mark.parametrize(
    "source",
    [
        "import bitfold.models.first",
        "def build():\n    from bitfold.models import first",
        "if TYPE_CHECKING:\n    from .first import Model",
        "pkgutil.resolve_name('bitfold.models.first:Model')",
    ],
)
def test_an_import_cycle_is_found(source):
    sources = {
        Path("models/first.py"): "from bitfold.models.second import Layer",
        Path("models/second.py"): source,
    }
    assert set(find_import_cycle(sources)) == {"bitfold.models.first", "bitfold.models.second"}


def test_the_source_keeps_the_import_rules():
    sources = read_sources()
    assert {Path(path.parts[1]).stem for path in sources if path.parts[0] == "coding"} > set(
        CODING_LAYERS
    )
    assert {path.parts[0].removesuffix(".py") for path in sources} > set(LAYERS)
    assert [fault for element in sources.items() for fault in find_violations(*element)] == []


@pytest.mark.parametrize(
    ("path", "source"),
    [
        ("errors.py", "from bitfold.theory import entropy"),
        ("models/rnn.py", "def step():\n    import bitfold.coding.coders"),
        ("models/rnn.py", "from ..coding import stack"),
        ("models/rnn.py", "from bitfold import coding"),
        ("coding/codec.py", "pkgutil.resolve_name(f'bitfold.training.{name}')"),
        ("coding/engine.py", "if TYPE_CHECKING:\n    from bitfold.coding.store import model_file"),
        ("coding/engines/text/engine.py", "from bitfold.coding.registry import FAMILIES"),
        ("coding/coders/lanes.py", "from bitfold.coding import container"),
        ("coding/store/export.py", "from bitfold.coding.codec import Codec"),
        ("evaluation/run.py", "import bitfold"),
        ("training/run.py", "from bitfold.commands.diagnostics import say"),
        ("commands/info.py", "from constriction import stream"),
        ("coding/codec.py", "importlib.import_module('lightning')"),
    ],
)
def test_a_breach_is_found(path, source):
    assert list(find_violations(Path(path), source))


def test_the_wheel_holds_every_package():
    top_packages = [file.parent for file in ROOT.glob("*/__init__.py")]
    directories = {file.parent for top in top_packages for file in top.rglob("*.py")}
    actual = {
        ".".join(["bitfold", *directory.relative_to(ROOT).parts]) for directory in directories
    }
    assert set(PACKAGES) == {"bitfold", *actual}


def test_compressing_loads_no_library_of_training(tiny_model):
    """Not through another library either. tests/commands/test_processes.py tries the commands."""
    program = """
import sys, bitfold, support
for experiment, path in zip(sys.argv[1::2], sys.argv[2::2]):
    tiny, codec = support.TINY_EXPERIMENTS[experiment], bitfold.load(path)
    codec.decompress(codec.compress(tiny.create_sample(), **tiny.options))
print(*sys.modules)
"""
    experiments = ["text", "markov", "hmm", "gru", "vae", "photo", "hyperprior"]
    arguments = [word for name in experiments for word in (name, tiny_model(name))]
    assert not TRAINING_LIBRARIES & set(run_python("-c", program, *arguments).split())
