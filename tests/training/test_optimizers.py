import pytest
import torch
from torch import nn

from bitfold.training.optimizers.muon import Muon
from bitfold.training.optimizers.soap import Soap


@pytest.mark.parametrize("shape", [(20, 50), (50, 20)])
def test_muon_matrix_update_matches_torch(shape):
    def run_steps(optimizer_class, **options):
        torch.manual_seed(0)
        weight = torch.zeros(shape, requires_grad=True)
        optimizer = optimizer_class([weight], lr=0.1, weight_decay=0.5, **options)
        for _ in range(3):
            weight.grad = torch.randn(shape)
            optimizer.step()
        return weight.detach()

    actual, expected = run_steps(Muon), run_steps(torch.optim.Muon, adjust_lr_fn="match_rms_adamw")
    assert (actual - expected).norm() < 0.05 * expected.norm()  # The tolerance for bfloat16.


@pytest.mark.parametrize("optimizer_class", [Muon, Soap])
def test_dense_and_sparse_weights_converge_and_unused_rows_are_unchanged(optimizer_class):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(40, 16, sparse=True), nn.Linear(16, 16))
    unused, targets = model[0].weight[30:].clone(), torch.randn(30, 16)
    groups = [{"params": model[0].parameters(), "lr": 0.5}, {"params": model[1].parameters()}]
    optimizer, losses = optimizer_class(groups, lr=0.01), []
    for _ in range(150):
        rows = torch.randint(30, (64,))
        optimizer.zero_grad()
        losses.append((model(rows) - targets[rows]).square().mean())
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.05 * losses[0]
    assert torch.equal(model[0].weight[30:], unused)
