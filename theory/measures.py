"""Entropy and related measures of discrete distributions.

Lists and numpy arrays give floats and arrays. If any argument is a tensor, the result is a
differentiable tensor. All functions share these arguments and errors.

Args:
    base: The logarithm base of the result; the default of 2 gives bits.
    axis: The axis that sums to 1, which the result omits. If None, an array is one distribution.
    log: Whether the arguments are natural logs of probabilities, such as `log_softmax` returns.

Raises:
    InputError: An argument is not a valid distribution, two arguments differ in shape or outcomes,
        or `base` or `axis` is invalid.
"""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitfold.errors import InputError
from bitfold.theory import checks, continuous
from bitfold.theory.checks import Axis, Values


def information_content(p: Values, base: float = 2, *, log: bool = False) -> Values:
    """Return −log p in `base` for each entry of `p`, which has any shape and any sum.

    If `log`, `p` contains natural logs.

    Raises:
        InputError: An entry is not a probability, or `base` is invalid.
    """
    (events,) = _parse_distributions({"p": p}, log=log, sums_to_one=False)
    return _convert_to_base(-events.logs, base)


def entropy(p: Values, base: float = 2, *, axis: Axis = None, log: bool = False) -> Values:
    """Return the entropy H(p) = −Σ p log p.

    Args:
        p: Probabilities, or a continuous distribution, which gives its differential entropy.
        base: The logarithm base; 2 gives bits.
        axis: The axis that sums to 1, which the result omits. If None, `p` is one distribution.
        log: Whether `p` contains natural logs of probabilities.

    Raises:
        InputError: `p` is not a distribution along `axis`, or `base` is invalid.
    """
    if continuous.is_parametric(p):
        return continuous.differential_entropy(p, base)
    (mass,) = _parse_distributions({"p": p}, axis=axis, log=log)
    return _convert_to_base(-mass.expectation(mass.logs, axis), base)


def cross_entropy(
    p: Values, q: Values, base: float = 2, *, axis: Axis = None, log: bool = False
) -> Values:
    """Return H(p, q) = −Σ p log q, the mean code length of data from `p` under the model `q`.

    The arguments and errors are those of `kl_divergence`.
    """
    if continuous.is_parametric(p) or continuous.is_parametric(q):
        if isinstance(p, continuous.Gaussian):  # A point mass would give ∞ − ∞.
            checks.as_positive(p.variance, "p's variance")
        return kl_divergence(p, q, base) + entropy(p, base)
    source, model = _parse_distributions({"p": p, "q": q}, axis=axis, log=log)
    return _convert_to_base(-source.expectation(model.logs, axis), base)


def kl_divergence(
    p: Values, q: Values, base: float = 2, *, axis: Axis = None, log: bool = False
) -> Values:
    """Return KL(p ‖ q) = Σ p log (p / q), which is infinite if `q` is 0 where `p` is not.

    `p` and `q` are tables of one shape, two `Gaussian`s, two torch distributions or two scipy
    distributions. `base`, `axis` and `log` are as in `entropy`.

    Raises:
        InputError: An argument is invalid, or `p` and `q` differ in type, shape or outcomes.
        ConvergenceError: The numerical integral for scipy distributions did not converge.
    """
    if continuous.is_parametric(p) or continuous.is_parametric(q):
        return _convert_to_base(continuous.kl_nats(p, q), base)
    source, model = _parse_distributions({"p": p, "q": q}, axis=axis, log=log)
    return _convert_to_base(-source.expectation(model.log_ratio(source), axis), base)


def perplexity(
    p: Values, q: Values | None = None, *, axis: Axis = None, log: bool = False
) -> Values:
    """Return 2^H(p), or 2^H(p, q) if `q` is given, with H in bits.

    The arguments and errors are those of `entropy` and `cross_entropy`.
    """
    if q is None:
        return 2 ** entropy(p, axis=axis, log=log)
    return 2 ** cross_entropy(p, q, axis=axis, log=log)


def joint_entropy(joint: Values, base: float = 2, *, log: bool = False) -> Values:
    """Return H(X, Y, …) for the table `joint`, which has one axis per variable.

    `base`, `log` and the errors are as in `entropy`.
    """
    (mass,) = _parse_distributions({"joint": joint}, log=log)
    return _convert_to_base(-mass.expectation(mass.logs), base)


def conditional_information_content(joint: Values, base: float = 2, *, log: bool = False) -> Values:
    """Return the table −log p(y | x) for `joint` (X, Y). It is ∞ where p(x, y) is 0.

    `base`, `log` and the errors are as in `entropy`.
    """
    (mass,) = _parse_distributions({"joint": joint}, log=log, ndim=2)
    return _convert_to_base(-mass.condition_on(0).logs, base)


def conditional_entropy(joint: Values, base: float = 2, *, log: bool = False) -> Values:
    """Return H(Y | X) = −Σ p(x, y) log p(y | x) for the table `joint` (X, Y).

    `base`, `log` and the errors are as in `entropy`.
    """
    (mass,) = _parse_distributions({"joint": joint}, log=log, ndim=2)
    return _convert_to_base(-mass.expectation(mass.condition_on(0).logs), base)


def conditional_cross_entropy(
    p: Values, q: Values, base: float = 2, *, log: bool = False
) -> Values:
    """Return −Σ p(x, y) log q(y | x) for the joint tables `p` and `q`, both (X, Y).

    `base`, `log` and the errors are as in `kl_divergence`.
    """
    source, model = _parse_distributions({"p": p, "q": q}, log=log, ndim=2)
    return _convert_to_base(-source.expectation(model.condition_on(0).logs), base)


def conditional_kl_divergence(
    p: Values, q: Values, base: float = 2, *, log: bool = False
) -> Values:
    """Return Σ p(x, y) log [p(y | x) / q(y | x)] for the joint tables `p` and `q`, both (X, Y).

    `base`, `log` and the errors are as in `kl_divergence`.
    """
    source, model = _parse_distributions({"p": p, "q": q}, log=log, ndim=2)
    return _convert_to_base(
        -source.expectation(model.condition_on(0).log_ratio(source.condition_on(0))), base
    )


def pointwise_mutual_information(joint: Values, base: float = 2, *, log: bool = False) -> Values:
    """Return the table log [p(x, y) / (p(x) p(y))] for `joint` (X, Y). It is −∞ where p is 0.

    `base`, `log` and the errors are as in `entropy`.
    """
    (mass,) = _parse_distributions({"joint": joint}, log=log, ndim=2)
    return _convert_to_base(mass.condition_on(0).log_ratio(mass.marginal(1)), base)


def mutual_information(joint: Values, base: float = 2, *, log: bool = False) -> Values:
    """Return I(X; Y) = H(Y) − H(Y | X) for the table `joint` (X, Y).

    `base`, `log` and the errors are as in `entropy`.
    """
    (mass,) = _parse_distributions({"joint": joint}, log=log, ndim=2)
    return _convert_to_base(
        mass.expectation(mass.condition_on(0).log_ratio(mass.marginal(1))), base
    )


def conditional_mutual_information(joint: Values, base: float = 2, *, log: bool = False) -> Values:
    """Return I(X; Y | Z) for the table `joint` (X, Y, Z).

    `base`, `log` and the errors are as in `entropy`.
    """
    (mass,) = _parse_distributions({"joint": joint}, log=log, ndim=3)
    return _convert_to_base(
        mass.expectation(mass.condition_on(0, 2).log_ratio(mass.marginal(1, 2).condition_on(2))),
        base,
    )


@dataclass(frozen=True)
class _ProbabilityMass:
    """Probabilities and their natural logs, in the array library `xp` (numpy or torch).

    An operation that would evaluate log 0 receives a finite placeholder, and its result is masked
    afterwards. Masking alone would leave NaN in the gradients.
    """

    xp: Any
    values: Any
    logs: Any

    @property
    def impossible(self) -> Any:
        return self.logs == -math.inf

    def expectation(self, terms: Any, axis: Axis = None) -> Any:
        """Return Σ p · `terms` along `axis`, where 0 · −∞ = 0."""
        infinite = terms == -math.inf
        products = self.values * self.xp.where(infinite, 0, terms)
        return self.xp.where(infinite & ~self.impossible, -math.inf, products).sum(axis=axis)

    def log_ratio(self, other: "_ProbabilityMass") -> Any:
        """Return ln(self / `other`), treating a denominator of 0 as 1."""
        return self.logs - self.xp.where(other.impossible, 0, other.logs)

    def marginal(self, *kept_axes: int) -> "_ProbabilityMass":
        """Sum over all axes except `kept_axes`, leaving them at length 1."""
        xp, summed = self.xp, tuple(a for a in range(self.logs.ndim) if a not in kept_axes)
        peak = xp.amax(self.logs, axis=summed, keepdims=True)
        empty = peak == -math.inf
        peak = xp.where(empty, 0, peak)
        total = xp.exp(self.logs - peak).sum(axis=summed, keepdims=True)
        return _from_logs(xp, xp.where(empty, -math.inf, peak + xp.log(total + empty)))

    def condition_on(self, *axes: int) -> "_ProbabilityMass":
        """Return the distributions of the other axes, conditioned on `axes`."""
        return _from_logs(self.xp, self.log_ratio(self.marginal(*axes)))


def _from_logs(xp: Any, logs: Any) -> _ProbabilityMass:
    return _ProbabilityMass(xp, xp.exp(logs), logs)


def _from_values(xp: Any, values: Any) -> _ProbabilityMass:
    zero = values == 0
    return _ProbabilityMass(xp, values, xp.where(zero, -math.inf, xp.log(values + zero)))


def _parse_distributions(
    arguments: dict[str, Values],
    *,
    log: bool,
    axis: Axis = None,
    ndim: int | None = None,
    sums_to_one: bool = True,
) -> list[_ProbabilityMass]:
    """Validate and convert `arguments`: all to torch if one is a tensor, or else to numpy."""
    arrays = {name: checks.as_floats(values, name, ndim) for name, values in arguments.items()}
    checks.validate_same_outcomes(**arguments)
    checks.validate_same_shape(**arrays)
    for name, array in arrays.items():
        tolerance = checks.get_sum_tolerance(arguments[name])
        if log and array.max() > tolerance:
            raise InputError(f"{name} must hold logs of probabilities, not {array.max():g}")
        probabilities = np.exp(array) if log else checks.as_weights(array, name)
        if sums_to_one:  # Renormalize, since rounding error could make a KL divergence negative.
            sums = checks.validate_sums(probabilities, name, axis, tolerance)
            arrays[name] = array - np.log(sums) if log else array / sums
        elif probabilities.max() > 1 + tolerance:
            raise InputError(f"{name} must hold probabilities, not {probabilities.max():g}")

    build = _from_logs if log else _from_values
    tensor = next(filter(checks.is_tensor, arguments.values()), None)
    if tensor is None:
        return [build(np, array) for array in arrays.values()]
    torch = sys.modules["torch"]
    tensor_options = {
        "dtype": torch.promote_types(tensor.dtype, torch.float32),
        "device": tensor.device,
    }
    return [
        build(
            torch,
            argument.to(**tensor_options)
            if checks.is_tensor(argument)
            else torch.tensor(array, **tensor_options),
        )
        for argument, array in zip(arguments.values(), arrays.values(), strict=True)
    ]


def _convert_to_base(nats: Values, base: float) -> Values:
    result = nats / checks.get_nats_per_unit(base) + 0.0  # The sum turns −0 into 0.
    return result if checks.is_tensor(result) or np.ndim(result) else float(result)
