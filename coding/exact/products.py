"""Exact matrix products. Both operands are quantized per row, so no row depends on another.

A function that names a torch function takes the same arguments.
"""

import math
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from bitfold.coding.exact import int8_products, sums
from bitfold.coding.exact.tensors import as_rows, has_kernels
from bitfold.coding.kernels import gemm_int16, rounding
from bitfold.coding.kernels.rounding import Patches
from bitfold.errors import ModelError

_CACHE_ATTRIBUTE = "bitfold_prepared"


def mark_constant(weight: Tensor) -> None:
    """Declare that `weight` never changes, so that products quantize it once and cache it."""
    setattr(weight, _CACHE_ATTRIBUTE, {})


def get_prepared_weight[T](weight: Tensor, cache_key: Hashable, prepare: Callable[[], T]) -> T:
    """Return `prepare()`, cached on `weight` under `cache_key` if `weight` is marked constant."""
    cache: dict[Hashable, T] = getattr(weight, _CACHE_ATTRIBUTE, {})
    if cache_key not in cache:
        cache[cache_key] = prepare()
    return cache[cache_key]


def _round_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """Quantize `x` (..., K) to int16 (..., K) and float32 scales (..., 1)."""
    if not (has_kernels(x) and x.numel()):
        return rounding.round_tensor(x.float())
    integers, scales = map(torch.from_numpy, rounding.round_rows(as_rows(x)))
    return integers.view(x.shape), scales.view(*x.shape[:-1], 1)


def _multiply_rounded(left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]) -> Tensor:
    """Return left @ right.mT. Every partial sum is exact in float64, so all GEMMs agree."""
    return (left[0].double() @ right[0].double().mT).float() * left[1] * right[1].mT


def _prepare_product(weights: Tensor) -> Callable[[Tensor], Tensor]:
    """Return a function from int16 rows to their exact product with the int16 `weights.T`."""
    if weights.shape[1] <= int8_products.MAX_DEPTH and int8_products.prefers_int8(weights.device):
        return int8_products.Int8Matrix(weights).multiply
    transposed = weights.double().mT
    return lambda rows: rows.double() @ transposed


class QuantizedMatrix:
    """A `weight` of shape (N, K), quantized and packed for its device.

    Raises:
        ModelError: If `validate_depth` rejects K.
    """

    def __init__(self, weight: Tensor) -> None:
        self.output_count, self.depth = weight.shape
        rounding.validate_depth(self.depth)
        if has_kernels(weight):
            self._panels = gemm_int16.Panels.from_weight(as_rows(weight))
        else:
            integers, scales = _round_rows(weight)
            self._multiply, self._scales = _prepare_product(integers), scales.mT

    def multiply_rows(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """Return `x @ weight.T + bias` (..., N), for `x` (..., K) and `bias` (N,).

        Raises:
            RuntimeError: If the last dimension of `x` is not K.
        """
        if x.shape[-1] != self.depth:
            raise RuntimeError(f"input has shape {tuple(x.shape)}; expected {self.depth} features")
        if has_kernels(x):
            out = self.multiply_patches(Patches.from_rows(as_rows(x)), bias)
            out = out.contiguous().view(*x.shape[:-1], self.output_count)
        else:
            integers, scales = _round_rows(x.reshape(-1, self.depth))
            out = self._multiply(integers).float() * scales * self._scales
            out = (out + (0 if bias is None else bias.float())).view(
                *x.shape[:-1], self.output_count
            )
        return out.to(x.dtype)

    def multiply_patches(self, patches: Patches, bias: Tensor | None) -> Tensor:
        """Return `patches @ weight.T + bias` (M, N), for M patches of K values. Only for CPU
        kernels.
        """
        padded_bias = self._panels.pad_bias(None if bias is None else bias.numpy(force=True))
        return torch.from_numpy(
            gemm_int16.multiply_patches(patches, self._panels, padded_bias)[:, : self.output_count]
        )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`."""
    if weight.dim() == 1:
        return linear(x, weight[None], bias).squeeze(-1)
    return get_prepared_weight(weight, "linear", lambda: QuantizedMatrix(weight)).multiply_rows(
        x, bias
    )


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """`torch.matmul`."""
    if not a.is_floating_point():
        return torch.matmul(a.cpu(), b.cpu()).to(a.device)  # CUDA has no integer GEMM.
    if b.dim() == 1:
        return linear(a, b)
    if b.dim() == 2:
        return get_prepared_weight(b, "matmul", lambda: QuantizedMatrix(b.mT)).multiply_rows(a)
    if a.dim() == 1:
        return matmul(a[None], b).squeeze(-2)
    return (_multiply_rounded(_round_rows(a), _round_rows(b.mT)) + 0).to(a.dtype)


def add_product(bias: Tensor, a: Tensor, b: Tensor, *, beta: float = 1, alpha: float = 1) -> Tensor:
    """`torch.addmm` and `torch.baddbmm`."""
    product = matmul(a, b) if alpha == 1 else matmul(a, b) * alpha
    return product if beta == 0 else product + (bias if beta == 1 else bias * beta)


def einsum(equation: str, operands: list[Tensor], *, path: object = None) -> Tensor:
    """`torch.einsum`, contracted from left to right regardless of `path`.

    Raises:
        ModelError: If `equation` repeats an index within one operand.
    """
    terms, output = _parse_equation(equation, operands)
    x, labels = operands[0], terms[0]
    for position in range(1, len(operands)):
        required_labels = output + "".join(terms[position + 1 :])
        x, labels = _contract(x, labels, operands[position], terms[position], required_labels)
    x, labels = _sum_unused_labels(x, labels, output)
    return x.permute([labels.index(label) for label in output])


def _parse_equation(equation: str, operands: list[Tensor]) -> tuple[list[str], str]:
    """Return the labels of each operand and of the result. Digits replace an ellipsis."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    ellipsis_ranks = [
        x.dim() - len(term.replace("...", "")) for term, x in zip(terms, operands, strict=True)
    ]
    digits = "9876543210"[10 - max(ellipsis_ranks) :]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    terms = [
        t.replace("...", digits[len(digits) - n :])
        for t, n in zip(terms, ellipsis_ranks, strict=True)
    ]
    if any(len(set(term)) < len(term) for term in terms):
        raise ModelError(f"einsum {equation!r} repeats an index, which is not an exact operation")
    return terms, output.replace("...", digits)


def _sum_unused_labels(x: Tensor, labels: str, required_labels: str) -> tuple[Tensor, str]:
    summed_dims = [dim for dim, label in enumerate(labels) if label not in required_labels]
    remaining_labels = "".join(label for label in labels if label in required_labels)
    return sums.reduce_sum(x, summed_dims) if summed_dims else x, remaining_labels


def _contract(
    a: Tensor, a_labels: str, b: Tensor, b_labels: str, required_labels: str
) -> tuple[Tensor, str]:
    a, a_labels = _sum_unused_labels(a, a_labels, required_labels + b_labels)
    b, b_labels = _sum_unused_labels(b, b_labels, required_labels + a_labels)
    batch = [label for label in a_labels if label in b_labels and label in required_labels]
    summed = [label for label in a_labels if label not in required_labels]
    sizes = dict(zip(a_labels, a.shape, strict=True))
    sizes |= {c: n for c, n in zip(b_labels, b.shape, strict=True) if sizes.get(c, 1) == 1}

    def arrange_operand(x: Tensor, labels: str, free_labels: list[str]) -> Tensor:
        groups = batch, free_labels, summed
        x = x.expand([sizes[label] for label in labels])
        x = x.permute([labels.index(label) for group in groups for label in group])
        return x.reshape([math.prod(sizes[label] for label in group) for group in groups])

    rows, columns = (
        [c for c in a_labels if c not in b_labels],
        [c for c in b_labels if c not in a_labels],
    )
    a, b = arrange_operand(a, a_labels, rows), arrange_operand(b, b_labels, columns).mT
    labels = batch + rows + columns
    return (matmul(a, b) if summed else a * b).reshape([sizes[c] for c in labels]), "".join(labels)
