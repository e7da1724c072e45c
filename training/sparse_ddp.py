"""A DDP strategy that supports sparse and absent gradients.

DDP expects sparse gradients only from an `nn.Embedding`, and NCCL cannot reduce them. Parameters
with sparse gradients are therefore excluded from DDP, and `average_over_ranks` averages them.
"""

from typing import Any

import torch
from lightning.pytorch.strategies import DDPStrategy, Strategy
from torch import Tensor
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel


class SparseDDPStrategy(DDPStrategy):
    """The strategy of `trainer=ddp`, for a `CompressionModule`."""

    def configure_ddp(self) -> None:
        """Wrap the module in DDP, after a trial batch shows the sparse and absent gradients."""
        module: Any = self.lightning_module
        weights = [weight for weight in module.parameters() if weight.requires_grad]
        gradients = torch.autograd.grad(module.compute_trial_loss(), weights, allow_unused=True)
        pairs = zip(weights, gradients, strict=True)
        sparse = [weight for weight, grad in pairs if grad is not None and grad.is_sparse]
        # DDP registers the parameters that require gradients at construction.
        for weight in sparse:
            weight.requires_grad_(False)
        self.model = DistributedDataParallel(
            module,
            self.determine_ddp_device_ids(),
            find_unused_parameters=any(gradient is None for gradient in gradients),
        )
        for weight in sparse:
            weight.requires_grad_(True)


def average_over_ranks(strategy: Strategy, gradient: Tensor) -> Tensor:
    """Average the sparse COO `gradient` over the ranks of `strategy`. Every rank must call this.

    Returns:
        An uncoalesced tensor of the same shape with the entries in rank order, as gradient
        accumulation over the ranks' batches would produce.
    """
    indices, values = gradient._indices().T, gradient._values()
    counts = strategy.all_gather(torch.tensor(len(values), device=values.device)).tolist()

    def gather_entries(entries: Tensor) -> Tensor:
        padding = [0, 0] * (entries.ndim - 1) + [0, max(counts) - len(entries)]
        gathered = strategy.all_gather(functional.pad(entries, padding))
        return torch.cat(
            [rank_entries[:count] for rank_entries, count in zip(gathered, counts, strict=True)]
        )

    return torch.sparse_coo_tensor(
        gather_entries(indices).T,
        gather_entries(values) / len(counts),
        gradient.shape,
        check_invariants=False,
    )
