import math
import subprocess
import sys
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats
from torch import distributions

from bitfold import BitfoldError, theory
from bitfold.theory import Distribution, Gaussian, normalize

seeds = st.integers(0, 2**32)


def sample_table(seed, *shape):
    """Return a random distribution of `shape`, in which about 30% of the entries are 0."""
    generator = np.random.default_rng(seed)
    weights = generator.random(shape) * (generator.random(shape) < 0.7)
    weights.flat[0] += 0.01
    return normalize(weights)


def build_letter_distribution(text):
    return Distribution.from_samples(letter=text)


@pytest.fixture
def dice():
    throws = product([1, 2, 3], repeat=2)
    return Distribution.from_space(throws, first=lambda t: t[0], second=lambda t: t[1], total=sum)


def test_two_dice(dice):
    assert dice.entropy("total") == approx(2.1972, abs=5e-5)
    assert dice.mutual_information("first", "total") == approx(0.6122, abs=5e-5)
    assert theory.mutual_information(dice.marginal("first", "total")) == approx(0.6122, abs=5e-5)
    assert dice.independent("first", "second")
    assert not dice.independent("first", "second", given="total")
    assert dice.mutual_information("first", "second", given="total") == approx(
        theory.conditional_mutual_information(dice)
    )
    assert dice.mutual_information("total", "total") == approx(dice.entropy("total"))
    assert dice.entropy("total", given=["first", "second"]) == approx(0)


def test_conditioning_and_moments(dice):
    assert (dice.expectation("total"), dice.variance("total")) == approx((4, 4 / 3))
    assert dice.expectation(lambda first, second: first * second) == approx(4)
    assert dice.given(total=5).probability(first=3) == approx(1 / 2)
    assert dice.given(lambda total: total > 4).marginal("first").table == approx([0, 1 / 3, 2 / 3])
    assert dice.conditional("total", given="first")[1] == approx([0, 1 / 3, 1 / 3, 1 / 3, 0])
    assert dice.marginal("total", "first").table.shape == (5, 3)


def test_distribution_constructors_agree():
    variables = {"sky": ["rain", "sun"], "wet": [0, 1]}
    variants = [
        Distribution([[0, 0.25], [0.5, 0.25]], variables),
        Distribution.from_samples(
            sky=["sun", "rain", "sun", "sun"], wet=torch.tensor([0, 1, 0, 1])
        ),
        Distribution.from_space(
            {("sun", 0): 0.5, ("sun", 1): 0.25, ("rain", 1): 0.25},
            sky=lambda day: day[0],
            wet=lambda day: day[1],
        ),
    ]
    for distribution in variants:
        assert distribution.variables == variants[0].variables
        assert distribution.table == approx(variants[0].table)


def test_a_rare_dependence_is_not_rounded_away():
    assert not Distribution([[1 - 1e-12, 0], [0, 1e-12]], ["x", "y"]).independent("x", "y")


@given(seeds)
def test_chain_rules_and_subadditivity(seed):
    joint, model = sample_table(seed, 3, 4), normalize(sample_table(seed + 1, 3, 4) + 0.01)
    rows, columns = joint.sum(axis=1), joint.sum(axis=0)
    joint_bits = theory.joint_entropy(joint)
    assert joint_bits == approx(theory.entropy(rows) + theory.conditional_entropy(joint))
    assert joint_bits <= theory.entropy(rows) + theory.entropy(columns) + 1e-12
    assert theory.mutual_information(joint) == approx(
        theory.entropy(rows) + theory.entropy(columns) - joint_bits
    )
    for measure, conditional in [
        (theory.kl_divergence, theory.conditional_kl_divergence),
        (theory.cross_entropy, theory.conditional_cross_entropy),
    ]:
        assert measure(joint, model) == approx(
            measure(rows, model.sum(axis=1)) + conditional(joint, model)
        )

    triple = sample_table(seed, 2, 3, 4)
    assert theory.mutual_information(triple.reshape(2, 12)) == approx(
        theory.mutual_information(triple.sum(axis=1))
        + theory.conditional_mutual_information(triple)
    )


@given(seeds)
def test_cross_entropy_is_entropy_plus_a_divergence_that_is_never_negative(seed):
    p, q = sample_table(seed, 4), sample_table(seed + 1, 4)
    assert theory.kl_divergence(p, q) >= -1e-12
    assert theory.kl_divergence(p, q) == approx(stats.entropy(p, q, base=2))
    assert theory.cross_entropy(p, q) == approx(theory.entropy(p) + theory.kl_divergence(p, q))


@given(seeds)
def test_data_processing_inequality(seed):
    joint, channel = (
        sample_table(seed, 3, 4),
        normalize(sample_table(seed + 1, 4, 5) + 1e-3, axis=1),
    )
    assert theory.mutual_information(joint @ channel) <= theory.mutual_information(joint) + 1e-12
    chain = Distribution(joint[:, :, None] * channel, ["x", "y", "z"])
    assert chain.independent("x", "z", given="y")


def test_pointwise_forms_bases_and_batches():
    joint = [[0.25, 0.25], [0.5, 0], [0, 0]]
    assert theory.information_content([0.5, 1, 0]).tolist() == [1, 0, math.inf]
    assert theory.conditional_information_content(joint)[:2] == approx(
        np.array([[1, 1], [0, math.inf]])
    )
    assert theory.pointwise_mutual_information(joint)[:, 1] == approx([1, -math.inf, -math.inf])
    assert theory.entropy([0.1] * 10, base=10) == approx(1)
    assert theory.entropy([[0.5, 0.5], [1, 0]], axis=1) == approx([1, 0])
    assert theory.perplexity([0.125] * 8) == approx(8)
    assert theory.perplexity([1, 0], [0.25, 0.75]) == approx(4)
    assert theory.kl_divergence([0.5, 0.5], [1, 0]) == math.inf
    assert theory.kl_divergence([0.333333] * 3, [1 / 3] * 3) == approx(0, abs=1e-12)


def test_log_inputs_avoid_underflow():
    p, q = torch.log_softmax(torch.tensor([[0.0, 0.0], [0.0, -2000.0]]), dim=1)
    assert theory.cross_entropy(p, q, math.e, log=True).item() == approx(1000)


@pytest.mark.parametrize(
    "measure",
    [
        theory.entropy,
        theory.conditional_entropy,
        theory.mutual_information,
        lambda p: theory.kl_divergence(p, [[0.25, 0.25], [0.1, 0.4]]),
        lambda q: theory.cross_entropy([[0.5, 0], [0.5, 0]], q),
    ],
)
def test_measures_are_differentiable(measure):
    weights = torch.tensor([[1, 2], [4, 3]], dtype=torch.float64, requires_grad=True)
    assert measure(normalize(weights)).item() == approx(measure(normalize(weights.tolist())))
    assert torch.autograd.gradcheck(lambda w: measure(normalize(w)), weights)
    with_zeros = torch.tensor([[0.5, 0], [0.5, 0]], requires_grad=True)
    measure(with_zeros).backward()
    assert with_zeros.grad.isfinite().all()


def test_continuous_measures_agree_across_libraries():
    location = torch.tensor(1.0, requires_grad=True)
    pairs = [
        (Gaussian(1, 4), Gaussian(0, 9)),
        (stats.norm(1, 2), stats.norm(0, 3)),
        (distributions.Normal(location, 2), distributions.Normal(0, 3)),
    ]
    for p, q in pairs:
        with torch.no_grad():
            assert float(theory.differential_entropy(p)) == approx(3.0471, abs=1e-4)
            assert float(theory.kl_divergence(p, q, math.e)) == approx(math.log(1.5) - 2 / 9)
            assert float(theory.information_gain(p, q, math.e)) == approx(math.log(1.5) - 2 / 9)
            expected = math.log(math.tau * 9) / 2 + 5 / 18
            assert float(theory.cross_entropy(p, q, math.e)) == approx(expected)
    assert theory.entropy(stats.norm(0, [1, 2])) == approx([2.0471, 3.0471], abs=1e-4)
    theory.kl_divergence(*pairs[2], math.e).backward()
    assert location.grad == approx(1 / 9)
    assert theory.kl_divergence(stats.norm(), stats.expon()) == math.inf
    assert theory.kl_divergence(stats.uniform(), stats.uniform(0, 4)) == approx(2)


def test_corrections_remove_most_of_the_bias():
    generator = np.random.default_rng(0)
    x, y = generator.integers(16, size=(2, 100, 512))

    def measure_bias(estimate, expected, *samples, **options):
        return abs(
            np.mean([estimate(*s, **options) for s in zip(*samples, strict=True)]) - expected
        )

    for arguments in (theory.estimate_entropy, 4, x), (theory.estimate_mutual_information, 0, x, y):
        uncorrected = measure_bias(*arguments, correction="none")
        assert measure_bias(*arguments, correction="miller-madow") < uncorrected / 3
        assert measure_bias(*arguments) < uncorrected / 10
    assert measure_bias(theory.estimate_kl_divergence, 1, x // 2, y) < 0.02
    assert theory.estimate_entropy("aaaa") == 0
    assert theory.estimate_entropy(np.array(["a", "bc"], object), correction="none") == approx(1)
    assert theory.estimate_entropy([[0, 1], [1, 0]], correction="none") == approx(1)
    points = generator.normal(size=(3000, 2))
    assert theory.estimate_differential_entropy(points) == approx(2 * 2.0471, abs=0.1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: theory.entropy([1.5, -0.5]), "p must not be negative"),
        (lambda: theory.kl_divergence([1, 0], [math.nan, 1]), "q holds NaN"),
        (lambda: theory.mutual_information([[3, 1], [1, 3]]), "joint must sum to 1.*normalize"),
        (lambda: theory.cross_entropy([1], [0.5, 0.5]), r"p has shape \(1,\) but q"),
        (lambda: theory.conditional_entropy([0.5, 0.5]), "joint must be 2-dimensional"),
        (lambda: theory.entropy([[1], [0, 0]]), "p must be a rectangular"),
        (lambda: theory.entropy([]), "p is empty"),
        (lambda: theory.entropy("ab"), "p must hold real numbers"),
        (lambda: theory.entropy([1], base=1), "base"),
        (lambda: theory.entropy([1], axis=1), "axis 1"),
        (lambda: theory.entropy([0.5, 0.5], log=True), "p must hold logs"),
        (lambda: theory.information_content(2), "p must hold probabilities"),
        (lambda: theory.kl_divergence(stats.norm(), [1]), "p and q must both"),
        (lambda: theory.kl_divergence(stats.cauchy(), stats.norm()), "does not converge"),
        (lambda: theory.kl_divergence(stats.norm([0, 1]), stats.norm()), "must be single"),
        (
            lambda: theory.kl_divergence(
                build_letter_distribution("aab"), build_letter_distribution("bbc")
            ),
            "p and q .* same values",
        ),
        (
            lambda: theory.information_gain(
                build_letter_distribution("a"), build_letter_distribution("b")
            ),
            "posterior and prior",
        ),
        (lambda: theory.cross_entropy(Gaussian(0, 0), Gaussian()), "p's variance"),
        (lambda: theory.entropy_from_counts([0.5, 0.5]), "counts must be integers.*0.5"),
        (lambda: theory.estimate_mutual_information([1, 2], [1]), "x has shape"),
        (lambda: theory.estimate_differential_entropy([1] * 9), "samples repeat"),
        (lambda: normalize([0, 0]), "counts sum to 0"),
        (lambda: Distribution([1, 0], "x").given(x=1), "cannot condition on x=1"),
        (lambda: Distribution([1, 0], "x").marginal("y"), "'y' is not a variable"),
        (lambda: Distribution([1, 0], ["x", "y"]), "variables names 2 axes"),
        (lambda: Distribution.from_samples(x=[1], y=[1, 2]), "equal, nonzero lengths"),
    ],
)
def test_invalid_input_error_names_the_parameter(call, message):
    with pytest.raises(BitfoldError, match=message):
        call()


def test_public_names_exist_and_are_imported_lazily():
    assert all(callable(getattr(theory, name)) for name in theory.__all__)
    loaded_modules = "{'torch', 'scipy.stats'} & set(sys.modules)"
    code = f"import sys, bitfold.theory.dirichlet; assert not {loaded_modules}"
    subprocess.run([sys.executable, "-c", code], check=True)
