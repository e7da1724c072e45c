"""The optimizers' base class: the loop over parameters, and the update for sparse gradients."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_INITIAL_ACCUMULATOR = 8.0  # In units of the mean squared gradient norm of a row.
_EPSILON = 1e-24


class PerParameterOptimizer(torch.optim.Optimizer):
    """Updates dense parameters with `step_dense`, and sparse tables with row-wise Adagrad."""

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None and weight.numel():
                    step_function = _step_rows if weight.grad.is_sparse else self.step_dense
                    step_function(weight, weight.grad, self.state[weight], group)
        return loss

    def step_dense(self, weight: Tensor, grad: Tensor, state: dict[str, Any], group: Any) -> None:
        """Update `weight` and `state` in place.

        Args:
            weight: The parameter.
            grad: Its dense gradient, of the same shape.
            state: Its optimizer state, which is empty on the first call.
            group: Its parameter group, which holds the hyperparameters.
        """
        raise NotImplementedError


def _step_rows(weight: Tensor, grad: Tensor, state: dict[str, Any], group: Any) -> None:
    """Apply row-wise Adagrad. Each entry is a separate update, so `grad` may be uncoalesced."""
    if not state:
        state["energy"] = weight.new_full((len(weight),), _INITIAL_ACCUMULATOR)
    row_indices, values = grad._indices()[0], grad._values()
    squares = torch.linalg.vector_norm(values, dim=1).square_()
    mean_square = squares.mean() + _EPSILON
    state["energy"].index_add_(0, row_indices, squares / mean_square)
    step_sizes = (
        (state["energy"][row_indices] * (mean_square / values.shape[1])).rsqrt_().mul_(-group["lr"])
    )
    weight.index_add_(0, row_indices, values.mul_(step_sizes[:, None]))
