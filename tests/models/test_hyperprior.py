import pytest
import torch
from support import run_python

from bitfold.errors import ConfigError
from bitfold.models.hyperprior.checkerboard import CheckerboardMask
from bitfold.models.hyperprior.lapped_transform import LappedTransform
from bitfold.models.hyperprior.model import HyperpriorModel
from bitfold.models.hyperprior.quantizers import (
    ERROR_NATS,
    Prediction,
    choose_symbols,
    compute_symbol_nats,
)
from bitfold.training.optimizers.soap import Soap


@pytest.mark.parametrize("side", [4, 8])
@torch.no_grad()
def test_lapped_transform_is_invertible_and_preserves_constants(side):
    torch.manual_seed(0)
    transform = LappedTransform(side)
    transform.overlap += 0.1 * torch.randn_like(transform.overlap)
    planes = torch.randn(2, 3, 16, 24)
    assert torch.allclose(transform.synthesize(transform.analyze(planes)), planes, atol=1e-4)
    assert transform.analyze(torch.ones(1, 1, 16, 16))[..., 1:].abs().max() < 1e-5


@torch.no_grad()
def test_synthesis_basis_functions_have_unit_norm():
    coefficients = torch.zeros(64, 3, 3, 1, 64)
    coefficients[:, 1, 1, 0] = torch.eye(64)
    errors = LappedTransform(8).synthesize(coefficients).square().sum((1, 2, 3))
    assert torch.allclose(errors, torch.ones(64), atol=1e-4)


@pytest.mark.parametrize("shape", [(1, 2, 2), (2, 3, 5)])
def test_checkerboard_gathers_four_neighbors_with_reflection(shape):
    grid = torch.arange(float(torch.Size(shape).numel())).view(*shape, 1)
    mask = CheckerboardMask(shape, grid.device)
    partitions = mask.split(grid)
    assert torch.equal(mask.merge(partitions), grid)
    actual = mask.merge([mask.gather_neighbors(c, partitions[1 - c]).flatten(1) for c in (0, 1)])
    padded = torch.nn.functional.pad(grid[..., 0], (1, 1, 1, 1), "reflect")
    neighbors = padded[:, 1:-1, :-2], padded[:, 1:-1, 2:], padded[:, :-2, 1:-1], padded[:, 2:, 1:-1]
    assert torch.equal(actual, torch.stack(neighbors, -1))


@pytest.mark.parametrize(("logit", "log_scale"), [(-8, -2), (0, 0), (5, 3)])
def test_the_distribution_of_symbols_sums_to_one(logit, log_scale):
    symbols = torch.arange(-500.0, 501)
    nats = compute_symbol_nats(symbols, *(torch.full_like(symbols, x) for x in (logit, log_scale)))
    assert float(torch.exp(-nats).sum()) == pytest.approx(1, abs=1e-4)


def test_chosen_symbols_have_near_minimum_cost():
    torch.manual_seed(0)
    log_scale = torch.empty(5000).uniform_(-1.5, 1.5)
    logit, latents = 2 * log_scale - 0.5, 1.5 * log_scale.exp() * torch.randn(5000)

    def compute_cost(symbols):
        return ERROR_NATS * (latents - symbols) ** 2 + compute_symbol_nats(
            symbols, logit, log_scale
        )

    chosen_symbols = choose_symbols(latents, Prediction(0 * latents, logit, log_scale))
    min_cost = (
        torch.stack([compute_cost(latents.round() + shift) for shift in range(-2, 3)])
        .amin(0)
        .mean()
    )
    assert compute_cost(chosen_symbols).mean() - min_cost < 0.1 * (
        compute_cost(latents.round()).mean() - min_cost
    )


def test_training_gives_every_weight_a_gradient_and_reduces_loss(make_model, crops):
    model = make_model()
    optimizer, costs = Soap(model.parameters(), lr=0.003), []
    for _ in range(20):
        loss = model.loss(crops)
        optimizer.zero_grad()
        (loss.bits + loss.penalty_bits).backward()
        optimizer.step()
        costs.append((loss.bits + loss.penalty_bits).item())
    assert all(
        weight.grad.any() for weight in model.parameters() if weight.dim() > 1 and len(weight)
    )
    assert costs[-1] < 0.9 * costs[0]


def test_soap_converges_faster_than_adam_on_ill_conditioned_regression():
    def compute_final_error(make_optimizer):
        torch.manual_seed(0)
        inputs = torch.logspace(0, -1.5, 12)[:, None] * torch.linalg.qr(torch.randn(12, 12)).Q
        weight = torch.randn(16, 12).requires_grad_()
        optimizer = make_optimizer([weight], lr=0.05, weight_decay=0)
        for _ in range(300):
            optimizer.zero_grad()
            (weight @ (torch.randn(8, 12) @ inputs).T).square().sum().backward()
            optimizer.step()
        return weight.detach().norm()

    assert compute_final_error(Soap) < 0.5 * compute_final_error(torch.optim.AdamW)


def test_meta_model_does_not_import_dynamo():
    program = """
import sys, torch
from bitfold.models.hyperprior.model import HyperpriorModel
with torch.device("meta"):
    HyperpriorModel()
print("torch._dynamo" in sys.modules)
"""
    assert run_python("-c", program).strip() == "False"


@pytest.mark.parametrize(
    "arguments",
    [{"width": 10}, {"width": 1 << 20}, {"synthesis_depth": "2"}, {"min_step": 200}],
)
def test_invalid_arguments_are_rejected_by_name(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        HyperpriorModel(**arguments)
