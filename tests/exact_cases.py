"""One or more calls of every exact operation. Run as a script, it prints a hash of each result.

The golden files pin those hashes, so a case is only ever added, and never edited.
"""

import hashlib
import json
import math
from functools import partial

import numpy as np
import torch
from golden.inputs import draw_integers
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

from bitfold.coding.exact import building_mode, exact_mode
from bitfold.coding.exact.weights import freeze, restore_weights

ROW, SEQUENCE, IMAGE, VOLUME = (5, 37), (3, 9, 16), (3, 4, 9, 10), (2, 2, 4, 5, 6)


def generate_values(shape, seed=0):
    """Return values in [-4, 4) that are independent of the machine and of library versions."""
    integers = draw_integers(tuple(shape), 2**24, seed) - 2**23
    return torch.from_numpy((integers / 2**21).astype(np.float32))


def get_attributes(module, names):
    return {name: getattr(module, name) for name in names.split()}


def create_multi_call(names, *extra_arguments):
    """Return a case that calls the torch functions or tensor methods `names` on its input.

    A callable in `extra_arguments` is applied to the input to compute that argument.
    """

    def call_functions(x):
        arguments = [
            argument(x) if callable(argument) else argument for argument in extra_arguments
        ]
        functions = [
            getattr(torch, name, None) or getattr(x.__class__, name) for name in names.split()
        ]
        return [function(x.clone(), *arguments) for function in functions]

    return call_functions


def wrap_integer_input(function):
    return lambda x: function(x.abs().long())


def flip_rows(x):
    return x.flip(0)


def to_indices(x):
    return x.abs().long()


def apply_complex_rotary(x):
    rotations = torch.polar(torch.ones_like(x[..., :8]), x[..., 8:])
    pairs = torch.view_as_complex(x.view(3, 9, 8, 2))
    rotated = pairs * rotations * torch.complex(x[..., :8], x[..., 8:]) * (0.6 + 0.8j)
    return torch.view_as_real(rotated), rotated.real, rotated.imag


def wrap_positive_input(function):
    return lambda x: function(x.abs() + 0.01)


def apply_rotary(x):
    frequencies = 1 / 10000 ** (torch.arange(0, 16, 2, device=x.device).float() / 16)
    angles = torch.outer(torch.arange(9.0, device=x.device), frequencies).repeat(1, 2)
    return x * angles.cos() + torch.cat([-x[..., 8:], x[..., :8]], -1) * angles.sin()


def split_heads(x, head_count):
    return x.unflatten(-1, (head_count, -1)).transpose(1, 2)


def apply_attention(x, query_head_count=2, key_head_count=2, **options):
    key = split_heads(x.roll(1, 1), query_head_count)[:, :key_head_count]
    return F.scaled_dot_product_attention(
        split_heads(x, query_head_count), key, key.flip(-1), **options
    )


def apply_indexed_writes(x):
    y, index = torch.empty_like(x), torch.arange(3, device=x.device)
    y[:] = 1
    y[index] = x[:3]
    y = y.index_put((index,), x[2:]).scatter(1, index[None], x)
    return y.scatter_(0, index[:, None], 2.0), torch.empty(2).fill_(1), x.new_empty(2).zero_()


# Functions of one tensor, by input shape. These are accurate to a few float32 ulps.
FUNCTIONS = {
    ROW: {
        **get_attributes(torch, "exp expm1 exp2 sigmoid tanh sin cos"),
        **get_attributes(torch, "erf erfc sum mean std reciprocal"),
        **{
            name: wrap_positive_input(f)
            for name, f in get_attributes(torch, "log log2 log10 log1p sqrt rsqrt").items()
        },
        **get_attributes(F, "relu relu6 leaky_relu elu selu gelu silu"),
        **get_attributes(F, "mish softplus logsigmoid hardtanh"),
        **get_attributes(F, "hardsigmoid hardswish softsign normalize"),
        "ndtr": torch.special.ndtr,
        "celu": partial(F.celu, alpha=2),
        "gelu_tanh": partial(F.gelu, approximate="tanh"),
        "softplus_beta": partial(F.softplus, beta=2, threshold=5),
        "glu": lambda x: F.glu(x[:, :36]),
        "logit": lambda x: torch.logit(x / 10 + 0.5, 0.2),
        "logaddexp": lambda x: torch.logaddexp(x, x.flip(0)),
        "add": lambda x: (torch.add(x, x.flip(1), alpha=0.3), x.sub(x[0], alpha=0.7), 1 - x, x + 2),
        "in_place": lambda x: F.silu(x.clone().add_(1).div_(3).exp_().mul_(0.1), inplace=True),
        "divide": lambda x: (x / 3, 3 / x, x.true_divide(x[0]), x.long() / 7, x.long() // 3),
        "remainder": lambda x: (x % 0.75, x.fmod(0.75), x // 0.75, x.long() % 3),
        "round": lambda x: (x.round(), x.round(decimals=1), x.floor(), x.ceil(), x.trunc()),
        "pow": lambda x: (x**2, x**3, x**-2, 2**x, x.abs() ** 0.5, x.abs() ** 1.7, x ** x.round()),
        "fused": lambda x: (x.lerp(x[0], 0.3), x.addcmul(x, x, value=0.3), x.addcdiv(x, x[0])),
        "ranges": lambda x: (torch.arange(0.1, 9, 0.3), torch.linspace(-1, 2, 50), torch.arange(4)),
        "float64": lambda x: (x.double().exp(), x.double().sum(1), x.double() / 3),
        "cumsum": lambda x: (x.cumsum(0), x.cumsum(1), (x > 0).cumsum(1)),
        "var": lambda x: (x.var(1), x.var(0, correction=0, keepdim=True), x.var(False)),
        "norm": lambda x: (x.norm(), x.norm(1, 1), x.norm(math.inf, 0)),
        "softmax": lambda x: (x.softmax(0), x.masked_fill(x > 3, -math.inf).softmax(-1)),
        "log_softmax": lambda x: (x.log_softmax(1), x.logsumexp(1), x.logsumexp(0, True)),
        "order": lambda x: (x.sort(), x.argsort(0, True), x.topk(3), x.max(1), x.argmin(0)),
        "writes": apply_indexed_writes,
        "views": create_multi_call(
            "atleast_1d atleast_2d atleast_3d detach diagonal flatten ravel squeeze t"
        ),
        "more_views": create_multi_call("resolve_conj resolve_neg unbind broadcast_tensors"),
        "by_dim": create_multi_call(
            "chunk unsafe_chunk split tensor_split unsqueeze repeat_interleave roll", 1
        ),
        "by_dims": create_multi_call("moveaxis movedim swapaxes swapdims transpose select", 0, 1),
        "by_shape": create_multi_call(
            "broadcast_to expand reshape view tile repeat new_ones new_zeros", ROW
        ),
        "like": create_multi_call("expand_as reshape_as view_as type_as copy_ set_", flip_rows),
        "slices": lambda x: (x[...], x[1:], x.T, x.mT, x.narrow(1, 2, 3), x.split([2, 3])),
        "windows": lambda x: (x.unfold(1, 3, 2), x.as_strided((2, 2), (1, 1)), x.permute(1, 0)),
        "joins": lambda x: [
            f([x, x])
            for f in get_attributes(torch, "cat concat concatenate hstack stack vstack").values()
        ],
        "copies": create_multi_call("diag diag_embed rot90 tril triu ones_like zeros_like zero_"),
        "grids": lambda x: (torch.meshgrid(x[0], x[1], indexing="ij"), F.one_hot(to_indices(x), 4)),
        "lookups": lambda x: (
            *(
                x.gather(1, to_indices(x)),
                x.take(to_indices(x)),
                x.take_along_dim(to_indices(x), 1),
            ),
            *(
                x[to_indices(x)],
                x.index_select(0, to_indices(x)[0]),
                x.index_fill(0, to_indices(x)[0], 1),
            ),
            x.index_copy(0, torch.tensor([1], device=x.device), x[:1]),
        ),
        "masks": lambda x: (x.masked_select(x > 0), x.masked_scatter(x > 0, x), x.where(x > 0, 1)),
        "constants": lambda x: (
            *(torch.eye(2), torch.full((2,), 0.1), torch.ones(2), torch.zeros(2)),
            *(torch.tril_indices(2, 2), torch.triu_indices(2, 2), torch.scalar_tensor(0.1)),
            *(torch.full_like(x, 0.1), x.new_full((2,), 0.1), torch.constant_pad_nd(x, (1, 1))),
            torch.ops.aten._to_copy(x, dtype=torch.float64),
        ),
        "extremes": create_multi_call(
            "all any amax amin aminmax argmax min count_nonzero nonzero nan_to_num"
        ),
        "kinds": create_multi_call(
            "isfinite isinf isnan isneginf isposinf sign neg frac diff square"
        ),
        "compare": create_multi_call(
            "eq ne ge gt le lt maximum minimum isin clip clamp_max clamp_min", flip_rows
        ),
        "search": lambda x: (
            *(torch.bucketize(x, x[0].sort()[0]), torch.searchsorted(x.sort()[0], x)),
            *(x.clamp(-1, 1), F.threshold(x, 1, 2), x.nonzero(as_tuple=True)),
        ),
        "scalars": lambda x: torch.tensor(
            [x.equal(x), bool(x[0, 0]), int(x.argmax()), torch.result_type(x, 1) == x.dtype]
        ),
        "bits": wrap_integer_input(
            create_multi_call(
                "__and__ __iand__ __or__ __ior__ __xor__ __ixor__ __lshift__ __ilshift__ __rshift__"
                " __irshift__ bitwise_and bitwise_or bitwise_xor bitwise_left_shift"
                " bitwise_right_shift logical_and logical_or logical_xor",
                flip_rows,
            )
        ),
        "integers": wrap_integer_input(
            lambda n: (
                *(~n, n.logical_not(), n[0].bincount(), n.cumprod(0), n.prod(0), n @ n.T),
                *(n.index_add(0, n[:, 0], n), n.scatter_add(1, n, n)),
            )
        ),
        "aliases": create_multi_call("divide multiply subtract", flip_rows),
        "dropout": lambda x: (F.dropout(x, 0.5, False), F.alpha_dropout(x, 0.5)),
    },
    SEQUENCE: {"rotary": apply_rotary, "complex_rotary": apply_complex_rotary},
    IMAGE: {
        "sum_dims": lambda x: (x.sum((1, 3)), x.mean((0, 2), keepdim=True)),
        "dropout2d": lambda x: F.dropout2d(x, 0.5, False),
        "pad": lambda x: [F.pad(x, (1, 2, 2, 0), mode) for mode in ("constant", "reflect")],
        "shuffle": lambda x: (F.pixel_unshuffle(F.pixel_shuffle(x, 2), 2), F.channel_shuffle(x, 2)),
        "patches": lambda x: F.unfold(x, 2),
    },
}
for rank, shape in enumerate((SEQUENCE, IMAGE, VOLUME), 1):
    average, modes = getattr(F, f"avg_pool{rank}d"), ["nearest", "nearest-exact"]
    modes += [["linear"], ["bilinear", "bicubic"], ["trilinear"]][rank - 1]
    FUNCTIONS.setdefault(shape, {}).update(
        {
            f"avg_pool{rank}d": lambda x, f=average: (f(x, 2), f(x, 3, 2, 1, True, False)),
            f"avg_pool{rank}d_padded": lambda x, f=average: f(x, 3, 2, 1, True),
            f"max_pool{rank}d": partial(getattr(F, f"max_pool{rank}d"), kernel_size=2),
            f"adaptive{rank}d": partial(getattr(F, f"adaptive_avg_pool{rank}d"), output_size=3),
            f"largest{rank}d": partial(getattr(F, f"adaptive_max_pool{rank}d"), output_size=3),
            f"global{rank}d": partial(getattr(F, f"adaptive_avg_pool{rank}d"), output_size=1),
            f"{modes[2]}_corners": partial(
                F.interpolate, size=7, mode=modes[2], align_corners=True
            ),
            **{
                f"{mode}{rank}d": partial(F.interpolate, scale_factor=2, mode=mode)
                for mode in modes
            },
            **{f"{mode}{rank}d_size": partial(F.interpolate, size=13, mode=mode) for mode in modes},
        }
    )

# These round their operands to 16 bits.
PRODUCTS = {
    ROW: {
        "matmul": lambda x: (x @ x.T, x.mm(x.T), x @ x[0], x.mv(x[1]), x[0].dot(x[0]), x[0] @ x.T),
        "addmm": lambda x: torch.addmm(x[:, :5], x, x.T, beta=0.5, alpha=2),
    },
    SEQUENCE: {
        "bmm": lambda x: (x @ x.mT, x.bmm(x.mT), torch.baddbmm(x[..., :9], x, x.mT)),
        "einsum": lambda x: (
            torch.einsum("bqd,bkd->bkq", x, x),
            torch.einsum("...d,ed", x, x[0]),
            torch.einsum("i,j->ij", x[0, 0], x[1, 1]),
            torch.einsum("bij,bkj,bkl->il", x, x, x),
        ),
        "attention": apply_attention,
        "viewed": lambda x: (x.mT.tanh().mT.view(-1), x.view(torch.int32)),
        "attention_causal": partial(apply_attention, is_causal=True, scale=0.1),
        "attention_grouped": partial(apply_attention, query_head_count=4, enable_gqa=True),
        "attention_masked": lambda x: apply_attention(x, attn_mask=x[:, None, :, :9] > -2),
        "attention_biased": lambda x: apply_attention(x, attn_mask=x[0, :, :9]),
    },
}


class LayerWrapper(nn.Module):
    def __init__(self, layer, call):
        super().__init__()
        self.layer, self.call = layer, call

    def forward(self, x):
        return self.call(self.layer, x)


LAYERS = {
    ROW: {
        "linear": lambda: nn.Linear(37, 45),
        "weight_norm": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(37, 3)),
        "embedding": lambda: LayerWrapper(
            nn.Embedding(4, 3), lambda layer, x: layer(x.abs().long())
        ),
        "prelu": lambda: nn.PReLU(37),
        "gru_cell": lambda: nn.GRUCell(37, 8),
        "lstm_cell": lambda: nn.LSTMCell(37, 8),
        "rnn_cell": lambda: nn.RNNCell(37, 8, bias=False),
        "rnn_relu_cell": lambda: nn.RNNCell(37, 8, nonlinearity="relu"),
    },
    SEQUENCE: {
        "gru": lambda: nn.GRU(16, 8, 2, batch_first=True),
        "lstm": lambda: nn.LSTM(16, 8, 2, batch_first=True, bidirectional=True, proj_size=5),
        "rnn": lambda: nn.RNN(16, 8, bias=False),
        "rnn_relu": lambda: nn.RNN(16, 8, nonlinearity="relu"),
        "layer_norm": lambda: nn.LayerNorm(16),
        "rms_norm": lambda: nn.RMSNorm((9, 16)),
        "multi_head": lambda: LayerWrapper(
            nn.MultiheadAttention(16, 2), lambda layer, x: layer(x, x, x)
        ),
        "encoder_layer": lambda: nn.TransformerEncoderLayer(16, 2, 32, batch_first=True),
        "conv1d": lambda: nn.Conv1d(9, 4, 4, padding="same", dilation=2),
        "conv_transpose1d": lambda: nn.ConvTranspose1d(9, 4, 3, dilation=2),
    },
    IMAGE: {
        "conv2d": lambda: nn.Conv2d(4, 35, 3, padding=1),
        "conv2d_strided": lambda: nn.Conv2d(4, 6, (3, 2), (2, 3), (1, 0), (2, 1), 2, bias=False),
        "conv2d_depthwise": lambda: nn.Conv2d(4, 8, 3, 2, 1, groups=4, padding_mode="circular"),
        "conv2d_channels_last": lambda: LayerWrapper(
            nn.Conv2d(4, 5, 3),
            lambda layer, x: F.interpolate(
                layer(x.contiguous(memory_format=torch.channels_last)).tanh(), scale_factor=2
            ),
        ),
        "conv_transpose2d": lambda: nn.ConvTranspose2d(4, 6, 5, 2, 2, 1),
        "conv_transpose2d_groups": lambda: nn.ConvTranspose2d(4, 6, 2, 3, groups=2),
        "group_norm": lambda: nn.GroupNorm(2, 4),
        "batch_norm": lambda: nn.BatchNorm2d(4),
        "instance_norm": lambda: nn.InstanceNorm2d(4, affine=True),
    },
    VOLUME: {
        "conv3d": lambda: nn.Conv3d(2, 3, 3, padding=1),
        "conv_transpose3d": lambda: nn.ConvTranspose3d(2, 3, 2, 2),
    },
}
SHAPES = {
    name: shape
    for table in (FUNCTIONS, PRODUCTS, LAYERS)
    for shape in table
    for name in table[shape]
}


def is_rounded(name):
    return name not in FUNCTIONS[SHAPES[name]]


def build_case(name, exact=True, device="cpu"):
    """Return the function of the case `name`, and its input."""
    shape = SHAPES[name]
    x = generate_values(shape).to(device)
    if name not in LAYERS[shape]:
        return {**FUNCTIONS[shape], **PRODUCTS.get(shape, {})}[name], x
    layer = LAYERS[shape][name]().eval()
    for seed, (key, weight) in enumerate(layer.state_dict().items(), 1):
        random_values = generate_values(weight.shape or (1,), seed).view(weight.shape) * 0.0625
        weight.copy_(random_values.abs() if key == "running_var" else random_values)
    if not exact:
        return layer, x
    with building_mode():
        exact_layer = LAYERS[shape][name]()
    return restore_weights(exact_layer, freeze(layer), device), x


def compute_results(name, exact=True, device="cpu"):
    function, x = build_case(name, exact, device)
    with exact_mode() if exact else torch.inference_mode():
        return tree_leaves(function(x))


def compute_digests(exact=True, device="cpu"):
    """Hash each case. Adding 0 clears the sign of a zero, which `max` leaves unspecified."""
    return {
        name: hashlib.sha256(
            b"".join(
                (output + 0).cpu().numpy().tobytes()
                for output in compute_results(name, exact, device)
            )
        ).hexdigest()
        for name in SHAPES
    }


if __name__ == "__main__":
    print(json.dumps({"exact": compute_digests(), "float": compute_digests(exact=False)}))
