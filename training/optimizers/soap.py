"""SOAP (Vyas et al., 2024): Adam in the eigenbasis of each weight matrix's gradient covariance.

Neighbouring pixels are strongly correlated, so an image model's loss is ill-conditioned in
directions that Adam's diagonal preconditioner cannot correct. The rotation adds a few small matrix
products per step.
"""

from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from bitfold.common.validation import validate_integer
from bitfold.training.optimizers.base import PerParameterOptimizer

_MAX_ROTATED_SIDE = 1024
_COVARIANCE_INTERVAL = 4  # Steps between updates of the gradient covariances.


class Soap(PerParameterOptimizer):
    """SOAP for matrices, and Adam for vectors.

    Args:
        params: The parameters or parameter groups.
        lr: The learning rate.
        betas: The decay rates of the first moment, and of the second moment and the covariances.
        weight_decay: The decoupled weight decay for parameters with two or more dimensions.
        refresh: The number of steps between updates of the eigenbases, at least 1.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 3e-3,
        betas: tuple[float, float] = (0.9, 0.98),
        weight_decay: float = 0.01,
        refresh: int = 40,
    ) -> None:
        validate_integer("optimizer.refresh", refresh, 1)
        defaults = {"lr": lr, "betas": tuple(betas), "weight_decay": weight_decay}
        super().__init__(params, defaults | {"refresh": refresh})

    def step_dense(self, weight: Tensor, grad: Tensor, state: dict[str, Any], group: Any) -> None:
        gradient = grad.reshape(len(grad) if grad.ndim else 1, -1)
        if not state:
            state.update(count=0, mean=torch.zeros_like(gradient), power=torch.zeros_like(gradient))
            for axis, side in enumerate(gradient.shape):
                if min(gradient.shape) > 3 and side <= _MAX_ROTATED_SIDE:
                    state[f"covariance{axis}"] = gradient.new_zeros(side, side)
                    state[f"basis{axis}"] = torch.eye(side, device=gradient.device)
        state["count"] = step_count = state["count"] + 1
        beta1, beta2 = group["betas"]

        rotated = _rotate_matrix(gradient, state)
        state["mean"].lerp_(rotated, 1 - beta1)
        state["power"].lerp_(rotated * rotated, 1 - beta2)
        direction = _rotate_matrix(
            state["mean"] / state["power"].sqrt().add_(1e-12), state, inverse=True
        )
        if weight.ndim > 1:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        step_size = group["lr"] * (1 - beta2**step_count) ** 0.5 / (1 - beta1**step_count)
        weight.sub_(direction.view(weight.shape), alpha=step_size)

        if step_count % _COVARIANCE_INTERVAL == 0:
            for axis, rows in enumerate((gradient, gradient.T)):
                if f"covariance{axis}" in state:
                    state[f"covariance{axis}"].addmm_(rows, rows.T, beta=beta2, alpha=1 - beta2)
        if step_count % group["refresh"] == 0 or step_count in (4, 16):
            _update_bases(state)


def _rotate_matrix(matrix: Tensor, state: dict[str, Any], inverse: bool = False) -> Tensor:
    """Rotate `matrix` into the eigenbases in `state`, or out of them if `inverse` is true."""
    if "basis0" in state:
        matrix = (state["basis0"] if inverse else state["basis0"].T) @ matrix
    if "basis1" in state:
        matrix = matrix @ (state["basis1"].T if inverse else state["basis1"])
    return matrix


def _update_bases(state: dict[str, Any]) -> None:
    """Run one step of orthogonal iteration, and transform Adam's moments to the new bases."""
    mean = _rotate_matrix(state["mean"], state, inverse=True)
    for axis in (0, 1):
        if (old_basis := state.get(f"basis{axis}")) is None:
            continue
        covariance = state[f"covariance{axis}"]
        power_iterate = covariance @ old_basis / (covariance.trace() + 1e-30) + 1e-7 * old_basis
        order = (old_basis * power_iterate).sum(0).argsort(descending=True)
        state[f"basis{axis}"] = new_basis = torch.linalg.qr(power_iterate[:, order]).Q.contiguous()
        squared_overlaps = (new_basis.T @ old_basis).square()
        state["power"] = (
            state["power"] @ squared_overlaps.T if axis else squared_overlaps @ state["power"]
        )
    state["mean"] = _rotate_matrix(mean, state)
