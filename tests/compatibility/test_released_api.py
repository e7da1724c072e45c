"""The Python names that the user manual of the first release shows still work as it shows them."""

import inspect
import operator
import pkgutil
from pathlib import Path

import pytest
from golden.case_types import load_codec
from support import run_python

from bitfold import errors, theory
from bitfold.coding.random_codebook import RandomCodebook
from bitfold.coding.symbol_codes import huffman_code
from bitfold.evaluation.analysis import Sample, analyze
from bitfold.evaluation.denoising import denoise, letter_channel
from bitfold.models import AutoregressiveModel, LatentModel, Loss, Model

_LINES = Path(__file__).with_name("released_api.txt").read_text().splitlines()
ENTRIES = {line.partition("(")[0]: line for line in _LINES if line.startswith("bitfold")}

Parameter = inspect.Parameter
POSITIONAL_KINDS = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC_KINDS = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parse_parameters(text):
    """Return the parameters of a signature such as `a, *, b=1`."""
    return list(inspect.signature(eval(f"lambda {text}: None")).parameters.values())


def get_parameters(target):
    """Return the parameters of a function, method or constructor, without `self`."""
    is_model = inspect.isclass(target) and issubclass(target, Model)  # `__new__` takes anything.
    signature = inspect.signature(target.__init__ if is_model else target)
    return [parameter for parameter in signature.parameters.values() if parameter.name != "self"]


def find_incompatibilities(released, current):
    """Yield each reason why a call that is valid for `released` may fail or change meaning."""
    unmatched = {parameter.name: parameter for parameter in current}
    for index, old in enumerate(released):
        if old.kind in VARIADIC_KINDS:
            candidates = current[index : index + 1] if old.kind == old.VAR_POSITIONAL else current
            new = next((entry for entry in candidates if entry.kind == old.kind), None)
        elif old.kind in POSITIONAL_KINDS:
            new = current[index] if index < len(current) else None
        else:
            new = unmatched.get(old.name)
        is_named = old.kind in (old.POSITIONAL_OR_KEYWORD, old.KEYWORD_ONLY)
        if new is None or new.kind != old.kind or (is_named and new.name != old.name):
            yield f"{old.kind.description} parameter {old} is missing or has moved"
            continue
        del unmatched[new.name]
        if old.default is not old.empty and (
            new.default is new.empty or old.default not in (..., new.default)
        ):
            yield f"parameter {old} is now {new}"
    for new in unmatched.values():
        if new.default is new.empty and new.kind not in VARIADIC_KINDS:
            yield f"new parameter {new} has no default"


@pytest.mark.parametrize("path", ENTRIES)
def test_name_imports_and_accepts_its_released_arguments(path):
    target = pkgutil.resolve_name(path)
    if signature := ENTRIES[path].removeprefix(path):
        released = parse_parameters(signature[1:-1])
        assert list(find_incompatibilities(released, get_parameters(target))) == []


@pytest.mark.parametrize(
    ("current", "is_compatible"),
    [
        ("a, b=1, *rest, c=None, d=2, **options", True),
        ("x, b=1, *args, c=0", False),
        ("b, a=1, *args, c=0", False),
        ("a, /, b=1, *args, c=0", False),
        ("a, b=2, *args, c=0", False),
        ("a, b=1, d=2, *args, c=0", False),
        ("a, b=1, *args, c", False),
        ("a, b=1, *args, c=0, d", False),
        ("a, b=1, *args", False),
    ],
)
def test_signature_comparison_detects_breaking_changes(current, is_compatible):
    released = parse_parameters("a, b=1, *args, c=...")
    assert any(find_incompatibilities(released, parse_parameters(current))) != is_compatible


def test_errors_keep_their_base_classes():
    for path in ENTRIES:
        if path.startswith("bitfold.errors:"):
            assert issubclass(
                pkgutil.resolve_name(path), pkgutil.resolve_name("bitfold:BitfoldError")
            )
    assert issubclass(errors.InputError, ValueError)
    assert issubclass(errors.DamagedFileError, errors.FormatError)
    assert issubclass(errors.WrongModelError, errors.ModelError)


_PROBLEM = [0.7, 0.3], "hamming", 0.1
# A function that returns the object, and its documented attributes.
OBJECTS = {
    "Codec": (
        lambda: load_codec("hmm"),
        "name device threads engine.coders file.family file.arguments file.float_model",
    ),
    "AutoregressiveModel": (AutoregressiveModel, "arguments alphabet_size domain context"),
    "LatentModel": (lambda: LatentModel([2], 2, [[1]]), "arguments alphabet_size item_shape"),
    "Loss": (lambda: Loss(0.0, 1), "bits symbols"),
    "SymbolCode": (lambda: huffman_code([0.5, 0.5]), "codewords kraft_sum is_prefix_free"),
    "RandomCodebook.encode": (
        lambda: RandomCodebook(*_PROBLEM, block_length=2).encode([0, 1]),
        "data restored block_bits",
    ),
    "denoise": (lambda: denoise(load_codec("hmm"), b"ten", letter_channel(0.1)), "data bits exact"),
    "Analysis": (
        lambda: analyze(Sample.from_data(b"abc" * 50), max_order=1),
        "orders entropy_bits_per_symbol preferred_order log2_bayes_factor warnings",
    ),
    "Analysis.orders": (
        lambda: analyze(Sample.from_data(b"abc" * 50), max_order=1).orders[1],
        "bits_per_symbol",
    ),
    "Capacity": (
        lambda: theory.channel_capacity([[1, 0], [0, 1]]),
        "bits input_distribution error_bits iterations value",
    ),
    "RateDistortion": (
        lambda: theory.rate_distortion(*_PROBLEM),
        "bits coding_distribution error_bits iterations value",
    ),
    "LossyFit": (
        lambda: theory.mall([0, 1, 0, 0], theory.Family.bernoulli(), "hamming", 0.1),
        "theta distribution cost penalty",
    ),
    "PreferredSet": (lambda: theory.PreferredSet(0.5), "regions"),
}


@pytest.mark.parametrize("name", OBJECTS)
def test_object_has_its_released_attributes(name):
    create_object, attribute_names = OBJECTS[name]
    operator.attrgetter(*attribute_names.split())(create_object())


@pytest.mark.parametrize(
    ("model", "option", "value"),
    [
        ("markov", "coder", "ans"),
        ("photo", "max_error", 2),
        ("hyperprior", "quality", 60),
        ("hyperprior", "psnr", 30),
        ("autoregressive", "given", 1),
        ("vae", "batch_size", 3),
    ],
)
def test_codec_accepts_its_released_option(model, option, value):
    assert getattr(load_codec(model).options(**{option: value}), option) == value


_ENVIRONMENT_PROGRAM = """
import os
import bitfold

assert bitfold.theory and bitfold.models  # The manual uses both after `import bitfold` alone.
lookup, names = type(os.environ).__getitem__, set()
type(os.environ).__getitem__ = lambda self, name: names.add(name) or lookup(self, name)
import torch
from bitfold.coding.exact import exact_mode

with exact_mode():
    torch.ones(2) + 1
print(*names)
"""


def test_released_environment_variable_is_read():
    """The manual's other variables belong to numba, torch, huggingface_hub and Python."""
    assert "BITFOLD_EXACT_ROUTE" in run_python("-c", _ENVIRONMENT_PROGRAM).split()
