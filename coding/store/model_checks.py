"""Checks that a user-defined model gives a correct, portable codec. A failure is a `ModelError`."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitfold.coding import exact
from bitfold.coding.engine import Options
from bitfold.coding.engines import latent
from bitfold.coding.engines.autoregressive import general
from bitfold.coding.engines.frozen_modules import rebuild_quantized_model
from bitfold.coding.engines.latent.engine import list_tensors
from bitfold.coding.engines.verification import verify_payload
from bitfold.coding.exact.model_errors import wrap_model_errors
from bitfold.coding.exact.weights import validate_submodules
from bitfold.coding.registry import FAMILIES, get_family_name
from bitfold.coding.store.model_file import ModelFile, describe_model
from bitfold.errors import ModelError
from bitfold.models import AutoregressiveModel, Batch, LatentModel
from bitfold.models.base import get_model_device
from bitfold.models.torch_private import DispatchMode, allow_nonzero_on_meta, tree_leaves

_LANE_COUNT, _SEQUENCE_LENGTH, _INTERLEAVED_STEPS = 3, 160, 32
_FLOAT_TOLERANCE, _EXACT_TOLERANCE = 1e-3, 1e-2  # As fractions of the largest output, or of 1.


def check_model(model: AutoregressiveModel | LatentModel) -> None:
    """Check that a model, trained or not, gives a correct and portable codec.

    It must not give NaN, the wrong shape or random output, keep state between calls, depend on
    later symbols or on the rest of its batch, step differently from its training pass, or use an
    operation that is not exact.

    Args:
        model: The model. Its weights and its training mode are left unchanged.

    Raises:
        ModelError: The first fault that was found.
    """
    with _enter_eval_mode(model):
        probe = _get_probe(model)
        with torch.no_grad():
            if isinstance(model, AutoregressiveModel):
                _check_autoregressive(model)
            else:
                _check_latent(model)
            expected = list(probe(model))
        quantized_model = rebuild_quantized_model(model)
        with exact.exact_mode():
            actual = list(probe(quantized_model))
        if any(
            _is_different(*pair, _EXACT_TOLERANCE) for pair in zip(expected, actual, strict=True)
        ):
            raise ModelError(
                "is not exact: rebuilt from its arguments and weights, it gives other outputs; "
                "keep every setting in a constructor argument, a parameter or a buffer"
            )
        _check_round_trip(model)


def check_devices(model: AutoregressiveModel | LatentModel) -> None:
    """Check, without a GPU, that training and coding with `model` use no stray CPU tensor.

    The model runs on torch's meta device, so it must not branch on the values of tensors.

    Raises:
        ModelError: An operation would mix devices.
    """
    with _enter_eval_mode(model):
        probe, symbols = _get_probe(model), _draw_symbols(model, _LANE_COUNT).to("meta")
        side_information = _get_side_information(model, _LANE_COUNT)
        meta_model, quantized_model = (
            copy.deepcopy(model).to("meta"),
            rebuild_quantized_model(model),
        )
        with torch.inference_mode():
            quantized_model.to("meta")
        with OneDevice(), allow_nonzero_on_meta():
            meta_model.loss(
                Batch(symbols, None if side_information is None else side_information.to("meta"))
            )
            with exact.exact_mode():
                list(probe(quantized_model))


class OneDevice(DispatchMode):
    """A context that raises `ModelError` where CUDA would fail: for operands on two devices."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        operands = {"index": args[:1], "index_put_": args[::2], "copy_": ()}.get(name, args)
        leaves = tree_leaves([operands, kwargs])
        if len({x.device for x in leaves if isinstance(x, Tensor) and x.dim()}) > 1:
            raise ModelError(f"would fail on a GPU: {name} is given a tensor left on the CPU")
        return func(*args, **(kwargs or {}))


@contextmanager
def _enter_eval_mode(model: Any) -> Iterator[None]:
    get_family_name(model)  # Raises for an object that is not a model.
    modes = {submodule: submodule.training for submodule in model.modules()}
    try:
        with wrap_model_errors(type(model).__name__):
            validate_submodules(model)
            model.eval()
            yield
    finally:
        for submodule, training in modes.items():
            submodule.training = training


def _get_probe(model: Any) -> Callable[[Any], Any]:
    if isinstance(model, AutoregressiveModel):
        return general.compute_probe_outputs
    if isinstance(model, LatentModel):
        return latent.compute_probe_outputs
    raise ModelError("is neither an AutoregressiveModel nor a LatentModel")


def _draw_symbols(model: Any, count: int, seed: int = 0) -> Tensor:
    is_autoregressive = isinstance(model, AutoregressiveModel)
    shape = (min(model.context, _SEQUENCE_LENGTH),) if is_autoregressive else model.item_shape
    symbols = np.random.default_rng(seed).integers(model.alphabet_size, size=(count, *shape))
    return torch.from_numpy(symbols).to(get_model_device(model))


def _get_side_information(model: Any, count: int) -> Tensor | None:
    return model.example_given(count).to(get_model_device(model)) if model.conditional else None


def _is_different(a: Tensor, b: Tensor, tolerance: float = _FLOAT_TOLERANCE) -> bool:
    a, b = a.cpu().float(), b.cpu().float()
    scale = max(1.0, float(a.nan_to_num(0, 0, 0).abs().max()))
    return not torch.allclose(a, b, rtol=0, atol=tolerance * scale)


def _check_repeatable(compute_outputs: Callable[[], list[Tensor]]) -> None:
    first = compute_outputs()
    if any(output.isnan().any() for output in first):
        raise ModelError("its output holds NaN")
    if any(_is_different(*pair, 1e-6) for pair in zip(first, compute_outputs(), strict=True)):
        raise ModelError("gives random output, or keeps state between calls, in eval mode")


def _check_stateless(method_name: str, expected: list[Tensor], actual: list[Tensor]) -> None:
    if any(_is_different(*pair, 1e-6) for pair in zip(expected, actual, strict=True)):
        raise ModelError(
            f"keeps state between calls: `{method_name}` gives another result for the same "
            "arguments after calls with other data; it must depend only on arguments and weights"
        )


def _check_stateless_steps(
    model: AutoregressiveModel, symbols: Tensor, side_information: Any
) -> None:
    """Check that a second set of sequences, stepped in alternation, changes no logits."""
    symbols = symbols[:, :_INTERLEAVED_STEPS]
    other_symbols = _draw_symbols(model, _LANE_COUNT, seed=1)[:, :_INTERLEAVED_STEPS]
    expected = list(general.iterate_logits(model, symbols, side_information))
    steps = [
        general.iterate_logits(model, sequences, side_information)
        for sequences in (symbols, other_symbols)
    ]
    _check_stateless("step", expected, [logits for logits, _ in zip(*steps, strict=True)])


def _check_stateless_layers(model: LatentModel) -> None:
    """Check each method after every call of an encoder's sequence on other items.

    A decoder calls the methods in reverse order, so none can rely on what an earlier one stored.
    """
    calls, other_calls = (_list_layer_calls(model, seed) for seed in (0, 1))
    expected = [[x.clone() for x in list_tensors(call())] for _, call in calls]
    for (method_name, call), outputs in zip(calls, expected, strict=True):
        for _, other_call in other_calls:
            other_call()
        _check_stateless(method_name, outputs, list_tensors(call()))


def _list_layer_calls(model: LatentModel, seed: int) -> list[tuple[str, Callable[[], Any]]]:
    """Return the method calls that encode random items, in order, each with the method's name."""
    value, side_information = (
        _draw_symbols(model, _LANE_COUNT, seed),
        _get_side_information(model, _LANE_COUNT),
    )
    generator, calls = torch.Generator().manual_seed(seed), []
    for layer, shape in enumerate(model.latent_shapes):
        calls.append(
            (
                "posterior",
                partial(_call_on_copy, model.compute_posterior, value, layer, side_information),
            )
        )
        value = torch.randn(_LANE_COUNT, *shape, generator=generator).to(get_model_device(model))
        calls.append(
            ("likelihood", partial(_call_on_copy, model.likelihood, value, layer, side_information))
        )
    return [*calls, ("prior", partial(model.prior, side_information))]


def _call_on_copy(method: Callable[..., Any], value: Tensor, *args: Any) -> Any:
    return method(value.clone(), *args)  # A method may overwrite its input.


def _check_autoregressive(model: AutoregressiveModel) -> None:
    symbols, side_information = (
        _draw_symbols(model, _LANE_COUNT),
        _get_side_information(model, _LANE_COUNT),
    )
    _check_repeatable(lambda: [model.compute_logits(symbols, side_information)])
    logits = model.compute_logits(symbols, side_information).clone()
    model.compute_logits(_draw_symbols(model, _LANE_COUNT, seed=1), side_information)
    _check_stateless("forward", [logits], [model.compute_logits(symbols, side_information)])
    _check_stateless_steps(model, symbols, side_information)

    perturbed_symbols, length = symbols.clone(), symbols.shape[1]
    perturbed_symbols[1:] = (perturbed_symbols[1:] + 1) % model.alphabet_size
    if _is_different(logits[0], model.compute_logits(perturbed_symbols, side_information)[0], 1e-6):
        raise ModelError("mixes the sequences of a batch: one's logits depend on the others")
    for position in sorted({0, 1, 2, length // 2, length - 2} & {*range(length)}):
        perturbed_symbols = symbols.clone()
        perturbed_symbols[:, position:] = (
            perturbed_symbols[:, position:] + 1
        ) % model.alphabet_size
        known = slice(position + 1)
        if _is_different(
            logits[:, known],
            model.compute_logits(perturbed_symbols, side_information)[:, known],
            1e-6,
        ):
            raise ModelError(
                f"peeks at the future: the logits up to position {position} change with the "
                "symbol at that position or after it"
            )

    stepped = general.compute_stepped_logits(model, symbols, side_information)
    for position in range(length):
        if _is_different(logits[:, position].log_softmax(-1), stepped[:, position].log_softmax(-1)):
            raise ModelError(
                f"its stepping disagrees with its training pass, first at position {position}"
            )
    try:
        model.compute_logits(symbols.new_zeros(1, model.context), _get_side_information(model, 1))
    except (RuntimeError, IndexError) as error:
        raise ModelError(
            f"fails on a sequence of its context, {model.context} symbols: set `context` to the "
            "most that it takes"
        ) from error


def _check_latent(model: LatentModel) -> None:
    _check_repeatable(lambda: list(latent.compute_probe_outputs(model)))
    _check_stateless_layers(model)

    def compute_bits(items: Tensor) -> Tensor:
        with torch.random.fork_rng():  # The same latent noise each time.
            return model.compute_elbo_terms(items, _get_side_information(model, _LANE_COUNT)).total

    items = _draw_symbols(model, _LANE_COUNT)
    bits = compute_bits(items)
    if not bits.isfinite().all():
        raise ModelError("its loss is NaN or infinite")
    items[1:] = 0
    if _is_different(bits[0], compute_bits(items)[0], 1e-6):
        raise ModelError("mixes the items of a batch: one's cost depends on the others")


def _check_round_trip(model: Any) -> None:
    class UnsavedModelFile(ModelFile):
        """Builds the class of `model` directly, since a test's class may not be importable."""

        def build_model(self) -> Any:
            return type(model)(**self.arguments)

    description = describe_model(model)
    model_file = UnsavedModelFile(
        **description, frozen=FAMILIES[description["family"]].freeze(model)
    )
    engine = model_file.create_engine("cpu")
    block, side_information = (
        _draw_symbols(model, _LANE_COUNT).numpy(force=True),
        _get_side_information(model, _LANE_COUNT),
    )
    if isinstance(model, AutoregressiveModel):
        block, side_information = (
            block[0],
            None if side_information is None else side_information[0],
        )
    block = block.astype(np.min_scalar_type(model.alphabet_size - 1))
    options = Options(
        engine.coders[0],
        given=None if side_information is None else side_information.numpy(force=True),
    )
    verify_payload(engine, model_file, "cpu", engine.encode(block, options).payload, block, options)
