import math
from dataclasses import astuple

import numpy as np
import pytest
from pytest import approx
from scipy import stats

from bitfold import BitfoldError, theory
from bitfold.theory import BetaPrior, DirichletPrior, Gaussian, NormalInverseGammaPrior, NormalPrior

CASES = [
    (BetaPrior(2, 3, trials=4), [0, 4, 3, 3]),
    (DirichletPrior([0.5, 1, 2]), [0, 2, 2, 1, 2]),
    (NormalPrior(1, 2, noise_variance=3), [0.5, -1, 4]),
    (NormalInverseGammaPrior(1, 2, 3, 4), [0.5, -1, 4]),
]


def test_bayes_rule_matches_known_posteriors():
    assert theory.bayes_rule(0.5, 1 / 50_000, 1 / 20) == approx(0.0002)
    assert theory.bayes_rule([0.9, 0.3], [0.25, 0.75]) == approx([0.5, 0.5])


def test_maximum_likelihood_and_map_fits():
    assert theory.fit_binomial(7, 10) == approx(0.7)
    assert theory.fit_binomial([1, 1, 0], prior=BetaPrior(2, 2)) == approx(3 / 5)
    assert theory.fit_categorical([3, 1, 0]) == approx([0.75, 0.25, 0])
    assert theory.fit_categorical([4, 3, 0], DirichletPrior([2, 2, 2])) == approx([0.5, 0.4, 0.1])
    assert theory.fit_gaussian([1, 5]) == Gaussian(3, 4)
    assert astuple(theory.fit_gaussian([1, 5], NormalPrior())) == approx((2, 1))
    assert astuple(theory.fit_gaussian([1, 5], NormalInverseGammaPrior())) == approx((2, 8 / 3.5))


@pytest.mark.parametrize(("prior", "data"), CASES)
def test_evidence_equals_product_of_sequential_predictions(prior, data):
    *priors, posterior = [prior, *prior.updates(data)]
    assert np.hstack(astuple(posterior)) == approx(np.hstack(astuple(prior.update(data))))
    predictions = [parameters.predictive() for parameters in priors]
    probabilities = [
        p.pdf(x) if hasattr(p, "pdf") else p[x] for p, x in zip(predictions, data, strict=True)
    ]
    assert theory.log_marginal_likelihood(prior, data) == approx(np.log2(probabilities).sum())


@pytest.mark.parametrize(("prior", "data"), CASES)
def test_information_gain_matches_sampling(prior, data):
    def to_scipy_distribution(parameters):
        if isinstance(parameters, BetaPrior):
            return stats.beta(parameters.successes, parameters.failures)
        if isinstance(parameters, DirichletPrior):
            return stats.dirichlet(parameters.concentration)
        if isinstance(parameters, NormalPrior):
            return stats.norm(parameters.mean, math.sqrt(parameters.variance))
        return stats.normal_inverse_gamma(*astuple(parameters))

    posterior_distribution, prior_distribution = (
        to_scipy_distribution(prior.update(data)),
        to_scipy_distribution(prior),
    )
    draws = posterior_distribution.rvs(50_000, random_state=0)
    draws = draws if isinstance(draws, tuple) else [draws.T]
    sampled = np.mean(posterior_distribution.logpdf(*draws) - prior_distribution.logpdf(*draws))
    assert theory.information_gain(prior.update(data), prior, math.e) == approx(sampled, abs=0.01)


def test_model_comparison_of_fair_and_biased_coins():
    fair_coin, biased, heads = [0.5, 0.5], BetaPrior(), [1] * 7
    assert theory.bayes_factor(biased, fair_coin, heads) == approx(128 / 8)
    assert theory.model_posterior([fair_coin, biased], heads, [0.8, 0.2]) == approx([0.2, 0.8])
    assert theory.model_posterior([fair_coin, biased], heads * 1000) == approx([0, 1])
    assert theory.bayes_factor(biased, fair_coin, heads * 1000) == math.inf
    assert theory.log_bayes_factor(Gaussian(1), Gaussian(0), [2], math.e) == approx(1.5)
    assert theory.information_gain([1, 0], fair_coin) == approx(1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.bayes_rule([0, 1], [1, 0]), "cannot condition on the evidence"),
        (lambda: theory.bayes_rule(0.5, 0.5, 0.1), "evidence must be at least"),
        (
            lambda: theory.fit_binomial(11, 10),
            "successes must hold integers from 0 to 10, but holds 11",
        ),
        (lambda: theory.fit_gaussian([1], BetaPrior()), "prior must be a NormalPrior"),
        (lambda: theory.fit_categorical([3, 0], DirichletPrior([0.5, 0.5])), "no unique mode"),
        (lambda: theory.model_posterior([[1, 0]], [1]), "impossible under all"),
        (lambda: BetaPrior(0, 1), "successes must be above 0"),
    ],
)
def test_invalid_input_error_names_the_parameter(call, message):
    with pytest.raises(BitfoldError, match=message):
        call()
