"""Information measures of `Gaussian`, `torch.distributions` and `scipy.stats` distributions."""

import math
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitfold.errors import ConvergenceError, InputError, get_first_line
from bitfold.theory.checks import Values, as_finite, as_number, get_nats_per_unit

KL_ERROR_NATS = 1e-6


@dataclass(frozen=True)
class Gaussian:
    """The normal distribution N(`mean`, `variance`). A variance of 0 is a point mass.

    Raises:
        InputError: A parameter is not a finite scalar, or `variance` is negative.
    """

    mean: float = 0.0
    variance: float = 1.0

    def __post_init__(self) -> None:
        for name in ("mean", "variance"):
            object.__setattr__(self, name, as_number(getattr(self, name), name))
        if self.variance < 0:
            raise InputError(f"variance must not be negative, but is {self.variance:g}")

    def second_moment_about(self, center: float) -> float:
        """Return E (X − `center`)²."""
        return self.variance + (self.mean - center) * (self.mean - center)


def summarize_samples(samples: Values, name: str) -> tuple[int, Gaussian]:
    """Return the number of `samples`, and the Gaussian with their mean and biased variance.

    Raises:
        InputError: `samples` is empty or not finite. The message calls it `name`.
    """
    array = as_finite(samples, name)
    return array.size, Gaussian(array.mean(), array.var())


def is_parametric(p: Any) -> bool:
    """Return whether `p` is a `Gaussian`, a torch distribution or a continuous scipy one."""
    return isinstance(p, Gaussian) or _is_torch(p) or _is_scipy(p)


def differential_entropy(p: Any, base: float = 2) -> Values:
    """Return h(p) = −∫ p log p in `base`, for a `Gaussian`, torch or scipy distribution `p`.

    A batch of distributions gives a result with the batch's shape.

    Raises:
        InputError: `base` is invalid, or `p` has an unsupported type.
    """
    unit = get_nats_per_unit(base)
    if isinstance(p, Gaussian):
        return math.log(math.tau * math.e * p.variance) / 2 / unit if p.variance else -math.inf
    if _is_scipy(p):
        return p.entropy() / unit
    if not _is_torch(p):
        raise InputError(
            "p must be a Gaussian, or a continuous distribution of torch or scipy,"
            f" not a {type(p).__name__}"
        )
    try:
        return p.entropy() / unit
    except NotImplementedError as error:
        raise InputError(f"torch has no entropy for p, a {type(p).__name__}") from error


def kl_nats(p: Any, q: Any) -> Values:
    """Return KL(`p` ‖ `q`) in nats, for two `Gaussian`, two torch or two scipy distributions.

    Raises:
        InputError: The types or batch shapes are unsupported or incompatible.
        ConvergenceError: The numerical integral for scipy distributions did not converge.
    """
    if isinstance(p, Gaussian) and isinstance(q, Gaussian):
        if not (p.variance and q.variance):
            return 0.0 if p == q else math.inf
        return (
            math.log(q.variance / p.variance) + p.second_moment_about(q.mean) / q.variance - 1
        ) / 2
    if _is_scipy(p) and _is_scipy(q) and hasattr(p, "ppf") and hasattr(q, "ppf"):
        return _integrate_kl(p, q)
    if not (_is_torch(p) and _is_torch(q)):
        raise InputError(
            "p and q must both be tables, Gaussians, torch distributions"
            " or frozen one-dimensional continuous scipy distributions,"
            f" not a {type(p).__name__} and a {type(q).__name__}"
        )
    try:
        return sys.modules["torch"].distributions.kl_divergence(p, q)
    except NotImplementedError as error:
        type_names = f"p, a {type(p).__name__}, from q, a {type(q).__name__}"
        raise InputError(f"torch has no KL divergence of {type_names}") from error
    except (RuntimeError, ValueError) as error:
        raise InputError(f"p and q are incompatible: {get_first_line(error)}") from error


def _integrate_kl(p: Any, q: Any) -> float:
    """Integrate ln (p / q) over the quantiles of `p`, which is invariant to location and scale."""
    from scipy.integrate import tanhsinh

    (p_low, p_high), (q_low, q_high) = p.support(), q.support()
    if np.ndim(p_low) or np.ndim(q_low):
        raise InputError(
            f"p and q must be single scipy distributions, but have batch shapes {np.shape(p_low)}"
            f" and {np.shape(q_low)}: use torch.distributions for batches"
        )
    if p_low < q_low or p_high > q_high:
        return math.inf

    def evaluate_integrand(tail_probability: np.ndarray) -> np.ndarray:
        points = np.stack([p.ppf(tail_probability), p.isf(tail_probability)])
        return (p.logpdf(points) - q.logpdf(points)).sum(axis=0)

    with np.errstate(all="ignore"):
        result = tanhsinh(evaluate_integrand, 0, 0.5, atol=KL_ERROR_NATS / 1000, maxlevel=12)
    if not result.error <= KL_ERROR_NATS * max(1, abs(result.integral)) < math.inf:
        raise ConvergenceError("the integral of KL(p ‖ q) does not converge: it may be infinite")
    return float(result.integral)


def _is_torch(p: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(p, torch.distributions.Distribution)


def _is_scipy(p: Any) -> bool:
    return hasattr(p, "logpdf") and hasattr(p, "entropy")
