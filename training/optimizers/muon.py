"""Muon (Jordan et al., 2024): SGD with orthogonalised momentum.

`torch.optim.Muon` cannot train a complete model, since it rejects biases and convolutions. It also
always computes in bfloat16, which most CPUs only emulate.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitfold.training.optimizers.base import PerParameterOptimizer
from bitfold.training.precision import has_fast_bfloat16

_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Of the paper's quintic polynomial.
_NEWTON_SCHULZ_STEP_COUNT = 5
_ADAM_RMS = 0.2  # The typical RMS of Adam's update, so that both updates share a learning rate.
_MIN_MATRIX_SIDE = 16


class Muon(PerParameterOptimizer):
    """Muon for matrices, and Adam without weight decay for the other dense parameters.

    A matrix is a parameter that is at least 16 by 16 once its trailing dimensions are flattened.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate of both updates.
        momentum: The Nesterov momentum coefficient for matrices.
        betas: Adam's decay rates for the first and second moments.
        weight_decay: The decoupled weight decay for matrices.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 5e-3,
        momentum: float = 0.95,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 0.01,
    ) -> None:
        defaults = {"lr": lr, "betas": tuple(betas), "weight_decay": weight_decay}
        super().__init__(params, defaults | {"momentum": momentum})

    def step_dense(self, weight: Tensor, grad: Tensor, state: dict[str, Any], group: Any) -> None:
        is_matrix = weight.ndim >= 2 and min(len(weight), weight[0].numel()) >= _MIN_MATRIX_SIDE
        (_step_matrix if is_matrix else _step_adam)(weight, grad, state, group)


def orthogonalize(matrix: Tensor) -> Tensor:
    """Approximate U Vᵀ for the 2-D `matrix` = U S Vᵀ, by Newton-Schulz iteration.

    The result is bfloat16 if the device supports that natively, and float32 otherwise.
    """
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalize(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    dtype = torch.bfloat16 if has_fast_bfloat16(matrix.device.type) else torch.float32
    x = (matrix / (matrix.norm() + 1e-12)).to(dtype)
    for _ in range(_NEWTON_SCHULZ_STEP_COUNT):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


def _step_matrix(weight: Tensor, grad: Tensor, state: dict[str, Any], group: Any) -> None:
    if not state:
        state["mean"] = torch.zeros_like(weight)
    state["mean"].lerp_(grad, 1 - group["momentum"])
    nesterov_update = grad.lerp(state["mean"], group["momentum"]).flatten(1)
    step_size = group["lr"] * _ADAM_RMS * max(nesterov_update.shape) ** 0.5
    weight.mul_(1 - group["lr"] * group["weight_decay"])
    weight.sub_(orthogonalize(nesterov_update).reshape(weight.shape), alpha=step_size)


def _step_adam(weight: Tensor, grad: Tensor, state: dict[str, Any], group: Any) -> None:
    if not state:
        state.update(steps=0, mean=torch.zeros_like(weight), square=torch.zeros_like(weight))
    beta1, beta2 = group["betas"]
    state["steps"] += 1
    state["mean"].lerp_(grad, 1 - beta1)
    state["square"].mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
    step_size = group["lr"] * (1 - beta2 ** state["steps"]) ** 0.5 / (1 - beta1 ** state["steps"])
    weight.addcdiv_(state["mean"], state["square"].sqrt().add_(1e-9), value=-step_size)
