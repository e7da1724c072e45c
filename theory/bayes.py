"""Bayes' rule, parameter estimation and model comparison.

A model is a `Prior`, or a fixed distribution: a `Gaussian`, or the probabilities of 0, 1, ….
Invalid arguments raise `InputError`.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import softmax

from bitfold.errors import InputError
from bitfold.theory import checks
from bitfold.theory.checks import Values
from bitfold.theory.continuous import Gaussian, is_parametric, summarize_samples
from bitfold.theory.measures import kl_divergence
from bitfold.theory.priors import (
    BetaPrior,
    DirichletPrior,
    NormalInverseGammaPrior,
    NormalPrior,
    Prior,
)


def bayes_rule(likelihood: Values, prior: Values, evidence: float | None = None) -> Values:
    """Return P(H | E) = P(E | H) P(H) / P(E), as a float or an array shaped like `prior`.

    Args:
        likelihood: P(E | H), for one hypothesis or for an array of them.
        prior: P(H), with the same shape.
        evidence: P(E). If None, `prior` must sum to 1, and P(E) is summed over the hypotheses.

    Raises:
        InputError: An argument is invalid, or P(E) is 0 or below the sum of P(E | H) P(H).
    """
    likelihoods = checks.as_weights(likelihood, "likelihood")
    if evidence is None:
        priors = checks.as_probabilities(prior, "prior")
    else:
        priors = checks.as_weights(prior, "prior")
        if priors.sum() > 1 + checks.SUM_TOLERANCE:
            raise InputError(f"prior must not sum to more than 1, but sums to {priors.sum():g}")
    checks.validate_same_shape(likelihood=likelihoods, prior=priors)
    joint = likelihoods * priors
    total = joint.sum() if evidence is None else checks.as_weights(evidence, "evidence", ndim=0)
    if not total:
        raise InputError("cannot condition on the evidence: its probability is 0")
    if joint.sum() > total * (1 + checks.SUM_TOLERANCE):
        raise InputError(
            f"evidence must be at least likelihood × prior = {joint.sum():g}, not {total:g}"
        )
    return joint / total if joint.ndim else float(joint / total)


def fit_binomial(successes: Values, trials: int = 1, prior: BetaPrior | None = None) -> float:
    """Estimate the success probability by maximum likelihood, or by MAP with a `prior`.

    `successes` is the count in one run of `trials`, or a sequence of counts from several runs.

    Raises:
        InputError: A count is outside [0, `trials`], `prior` has the wrong type, or the posterior
            has no unique mode.
    """
    trials = checks.as_integer("trials", trials)
    runs = checks.as_symbols(successes, "successes", trials + 1)
    if prior is None:
        return float(runs.mean()) / trials
    _validate_prior_type(prior, BetaPrior)
    return replace(prior, trials=trials).update(runs).mode()


def fit_categorical(counts: Values, prior: DirichletPrior | None = None) -> np.ndarray:
    """Estimate probabilities (K,) from `counts` (K,) by maximum likelihood, or MAP with `prior`.

    Raises:
        InputError: `counts` is invalid, `prior` has the wrong type or size, or there is no unique
            estimate.
    """
    array = checks.as_weights(counts, "counts", ndim=1)
    if prior is None:
        return checks.normalize(array)
    _validate_prior_type(prior, DirichletPrior)
    checks.validate_same_shape(counts=array, prior=np.array(prior.concentration))
    return DirichletPrior(tuple(array + prior.concentration)).mode()


def fit_gaussian(
    samples: Values, prior: NormalPrior | NormalInverseGammaPrior | None = None
) -> Gaussian:
    """Fit a Gaussian to `samples` by maximum likelihood, or by MAP with a `prior`.

    Raises:
        InputError: `samples` is empty or not finite, or `prior` has the wrong type.
    """
    _, maximum_likelihood = summarize_samples(samples, "samples")
    if prior is None:
        return maximum_likelihood
    _validate_prior_type(prior, NormalPrior, NormalInverseGammaPrior)
    return prior.update(samples).mode()


def log_marginal_likelihood(model: Any, data: Values, base: float = 2) -> float:
    """Return log p(`data` | `model`) in `base`: the negative of the ideal code length.

    Args:
        model: A `Prior`, a `Gaussian` with positive variance, or probabilities (K,).
        data: One observation, or a sequence of independent observations.
        base: The logarithm base; 2 gives bits.

    Raises:
        InputError: An argument is invalid, or `data` is outside the alphabet of `model`.
    """
    if isinstance(model, Prior):
        nats = model.compute_evidence_nats(data)
    elif isinstance(model, Gaussian):
        variance = checks.as_positive(model.variance, "model's variance")
        count, sample = summarize_samples(data, "data")
        normalized_error = sample.second_moment_about(model.mean) / variance
        nats = -count / 2 * (math.log(math.tau * variance) + normalized_error)
    else:
        table = checks.as_probabilities(model, "model", ndim=1)
        nats = float(checks.safe_log(table)[checks.as_symbols(data, "data", len(table))].sum())
    return nats / checks.get_nats_per_unit(base)


def log_bayes_factor(model: Any, rival: Any, data: Values, base: float = 2) -> float:
    """Return log [p(`data` | `model`) / p(`data` | `rival`)] in `base`.

    The arguments are those of `log_marginal_likelihood`.

    Raises:
        InputError: An argument is invalid, or `data` has probability 0 under both models.
    """
    model_log_evidence, rival_log_evidence = (
        log_marginal_likelihood(m, data, base) for m in (model, rival)
    )
    if model_log_evidence == rival_log_evidence == -math.inf:
        raise InputError("data is impossible under both model and rival")
    return model_log_evidence - rival_log_evidence


def bayes_factor(model: Any, rival: Any, data: Values) -> float:
    """Return p(`data` | `model`) / p(`data` | `rival`), with the errors of `log_bayes_factor`.

    The ratio overflows to infinity on long `data`, where `log_bayes_factor` stays finite.
    """
    with np.errstate(over="ignore"):
        return float(np.exp2(log_bayes_factor(model, rival, data)))


def model_posterior(models: Sequence[Any], data: Values, prior: Values = None) -> np.ndarray:
    """Return the posterior probabilities (M,) of the M `models`, given `data`.

    Each model is an argument of `log_marginal_likelihood`. `prior` (M,) defaults to uniform.

    Raises:
        InputError: An argument is invalid, or `data` has probability 0 under all models.
    """
    logs = checks.as_floats([log_marginal_likelihood(m, data, math.e) for m in models], "models")
    if prior is not None:
        weights = checks.as_probabilities(prior, "prior")
        checks.validate_same_shape(models=logs, prior=weights)
        logs = logs + checks.safe_log(weights)
    if logs.max() == -math.inf:
        raise InputError("cannot condition on data: it is impossible under all the models")
    return softmax(logs)


def information_gain(posterior: Any, prior: Any, base: float = 2) -> float:
    """Return KL(`posterior` ‖ `prior`) in `base`, for `Prior`s or inputs of `kl_divergence`.

    Raises:
        InputError: A distribution is invalid, or the two differ in type, shape or outcomes.
    """
    if isinstance(posterior, Prior):
        _validate_prior_type(prior, type(posterior))
        return posterior.kl_nats(prior) / checks.get_nats_per_unit(base)
    if is_parametric(posterior):
        return kl_divergence(posterior, prior, base)
    checks.validate_same_outcomes(posterior=posterior, prior=prior)
    posterior_table = checks.as_probabilities(posterior, "posterior")
    prior_table = checks.as_probabilities(prior, "prior")
    checks.validate_same_shape(posterior=posterior_table, prior=prior_table)
    return kl_divergence(posterior_table, prior_table, base)


def _validate_prior_type(prior: Any, *prior_types: type) -> None:
    if not isinstance(prior, prior_types):
        expected = " or a ".join(prior_type.__name__ for prior_type in prior_types)
        raise InputError(f"prior must be a {expected}, not a {type(prior).__name__}")
