"""Memoryless channels: a matrix with a row of output probabilities for each input."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.special import entr

from bitfold.theory import checks
from bitfold.theory.blahut_arimoto import MAX_ITERATIONS, TOLERANCE_BITS, Evaluation, Rate, maximize
from bitfold.theory.checks import Values

NEGLIGIBLE = 1e-200  # Smaller entries change no sum, and their products would be slow denormals.


@dataclass(frozen=True)
class Capacity(Rate):
    """A channel capacity in bits per channel use, at most `error_bits` below the true value.

    Attributes:
        input_distribution: The input probabilities that achieve `bits`, (inputs,).
    """

    input_distribution: np.ndarray


def channel_capacity(
    channel: Values,
    base: float = 2,
    *,
    tolerance: float = TOLERANCE_BITS,
    max_iterations: int = MAX_ITERATIONS,
) -> Capacity:
    """Compute C = max I(input; output) over input distributions.

    Args:
        channel: The transition probabilities, (inputs, outputs), with rows that sum to 1.
        base: The logarithm base of the result's `value`.
        tolerance: The maximum error, in bits.
        max_iterations: The iteration limit.

    Raises:
        InputError: An argument is invalid.
        ConvergenceError: The iteration limit was reached.
    """
    base = checks.as_base(base)
    rows = checks.as_probabilities(channel, "channel", ndim=2, axis=1)
    rows = np.where(rows < NEGLIGIBLE, 0, rows)
    rows = np.ascontiguousarray(rows[:, rows.any(axis=0)])
    noise = entr(rows).sum(axis=1)

    def evaluate_inputs(inputs: np.ndarray) -> Evaluation:
        # KL(row ‖ output distribution): its mean is I, and its maximum is at least C.
        divergences = -noise - rows @ np.log(inputs @ rows)
        return Evaluation(float(inputs @ divergences), float(divergences.max()), divergences)

    best = maximize(evaluate_inputs, len(rows), tolerance, max_iterations)
    return Capacity(
        best.weights,
        bits=max(0.0, best.nats) / math.log(2),
        error_bits=best.gap_nats / math.log(2),
        iterations=best.iterations,
        base=base,
    )


def transmit(symbols: Values, channel: Values, seed: int = 0) -> Values:
    """Sample the output of a memoryless channel.

    Args:
        symbols: Input symbols in [0, inputs), as bytes or an array of any shape.
        channel: The transition probabilities, (inputs, outputs), with rows that sum to 1.
        seed: The non-negative random seed.

    Returns:
        Bytes if `symbols` is bytes and outputs ≤ 256, or else an int64 array of the same shape.

    Raises:
        InputError: An argument is invalid.
    """
    rows = checks.as_probabilities(channel, "channel", ndim=2, axis=1)
    sent = checks.as_symbols(symbols, "symbols", len(rows))
    generator = np.random.default_rng(checks.as_integer("seed", seed, minimum=0))
    received = np.empty_like(sent)
    for symbol in np.unique(sent):
        indices = np.flatnonzero(sent == symbol)
        received[indices] = generator.choice(rows.shape[1], len(indices), p=rows[symbol])
    if isinstance(symbols, bytes | bytearray):
        return bytes(received.astype(np.uint8)) if rows.shape[1] <= 256 else received
    return received.reshape(np.shape(symbols))
