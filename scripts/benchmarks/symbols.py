"""Time `encode_symbols` and `decode_symbols` beside constriction and, optionally, CompressAI.

Each symbol has its own normal distribution. Times are the best of several runs, once warm.
"""

import argparse
import math
import sys
import types
from pathlib import Path

import torch
from timing import measure_best_time

import bitfold
from bitfold.models.distributions import Normal


def measure_bitfold(symbols: torch.Tensor, normal: Normal) -> tuple[int, float, float]:
    """Return the size in bytes, and the seconds to encode and to decode."""
    bitfold.decode_symbols(bitfold.encode_symbols(symbols, normal), normal)

    def decode() -> torch.Tensor:
        decoded = bitfold.decode_symbols(blob, normal)
        if decoded.is_cuda:
            torch.cuda.synchronize()
        return decoded

    blob, encode_seconds = measure_best_time(lambda: bitfold.encode_symbols(symbols, normal))
    decoded, decode_seconds = measure_best_time(decode)
    assert torch.equal(decoded, symbols)
    return len(blob), encode_seconds, decode_seconds


def measure_constriction(symbols: torch.Tensor, normal: Normal) -> tuple[int, float, float]:
    """The same for `QuantizedGaussian` on an `AnsCoder`."""
    from constriction import stream

    model, values = stream.model.QuantizedGaussian(-128, 127), symbols.int().numpy()
    parameters = normal.mean.double().numpy(), normal.log_scale.exp().double().numpy()

    def encode() -> object:
        coder = stream.stack.AnsCoder()
        coder.encode_reverse(values, model, *parameters)
        return coder.get_compressed()

    words, encode_seconds = measure_best_time(encode)
    decoded, decode_seconds = measure_best_time(
        lambda: stream.stack.AnsCoder(words).decode(model, *parameters)
    )
    assert (decoded == values).all()
    return words.nbytes, encode_seconds, decode_seconds


def measure_compressai(symbols: torch.Tensor, normal: Normal) -> tuple[int, float, float]:
    """The same for `GaussianConditional`, which codes the rounded distance from the mean."""
    from compressai.entropy_models import GaussianConditional

    coder = GaussianConditional(None)
    coder.update_scale_table(torch.linspace(math.log(0.11), math.log(256), 64).exp())
    scales, means = normal.log_scale.exp()[None], normal.mean.round()[None]
    values = symbols.float()[None]
    strings, encode_seconds = measure_best_time(
        lambda: coder.compress(values, coder.build_indexes(scales), means)
    )
    decoded, decode_seconds = measure_best_time(
        lambda: coder.decompress(strings, coder.build_indexes(scales), means=means)
    )
    assert torch.equal(decoded, values)
    return len(strings[0]), encode_seconds, decode_seconds


def register_compressai(site: Path) -> None:
    """Make CompressAI's entropy models importable without its other modules' dependencies."""
    package = sys.modules["compressai"] = types.ModuleType("compressai")
    package.__path__ = [str(site / "compressai")]
    package.get_entropy_coder, package.available_entropy_coders = lambda: "ans", lambda: ["ans"]


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--counts", type=int, nargs="+", help="numbers of symbols")
    parser.add_argument(
        "--compressai", type=Path, help="where pip --no-deps --target put CompressAI"
    )
    arguments = parser.parse_args()
    coders, is_cpu = {"bitfold": measure_bitfold}, arguments.device == "cpu"
    if is_cpu:
        coders["constriction"] = measure_constriction
    if is_cpu and arguments.compressai:
        register_compressai(arguments.compressai)
        coders["CompressAI"] = measure_compressai
    print(
        "| Coder | Symbols | Bytes | Over information | Encode ms | Decode ms |\n"
        + "|---" * 6
        + "|"
    )
    for count in arguments.counts or ([1000, 2_000_000] if is_cpu else [10**8]):
        torch.manual_seed(0)
        mean, log_scale = torch.rand(2, count, device=arguments.device)
        normal = Normal(mean * 40 - 20, log_scale * 4 - 1.5)
        symbols = normal.sample().round().long()
        information = -float(normal.log_mass(symbols).double().sum()) / math.log(256)
        for name, measure in coders.items():
            size, encode_seconds, decode_seconds = measure(symbols, normal)
            print(
                f"| {name} | {count:,} | {size:,} | {size - information:,.0f} "
                f"| {encode_seconds * 1000:.3f} | {decode_seconds * 1000:.3f} |"
            )


if __name__ == "__main__":
    main()
