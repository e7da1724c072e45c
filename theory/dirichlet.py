"""The Dirichlet–categorical evidence, shared by `priors` and the Markov model.

Logs are natural, and arguments are not validated. Compression imports this module, so it must
not import torch or scipy.stats.
"""

import numpy as np
from scipy.special import gammaln


def dirichlet_log_evidence(counts: np.ndarray, concentration: np.ndarray) -> float:
    """Return ln p(sequence) for its symbol `counts` (K,), under the `concentration` α (K,).

    This is ln [Γ(Σα) / Γ(Σα + n) · Π Γ(α + count) / Γ(α)], where n is the sum of `counts`.
    """
    return log_rising_factorial(concentration, counts) - log_rising_factorial(
        concentration.sum(), counts.sum()
    )


def log_rising_factorial(
    start: float | np.ndarray, steps: np.ndarray, repeats: np.ndarray | int = 1
) -> float:
    """Return Σ `repeats` · ln [Γ(`start` + `steps`) / Γ(`start`)], with broadcasting."""
    logs = gammaln(np.add(start, steps, dtype=np.float64)) - gammaln(start)
    return float(np.sum(repeats * logs))
