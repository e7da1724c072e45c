"""One row of the table of `scripts/check_gpu.py`: a GPU, once compiled, beside the CPU.

The data is synthetic, and the models are trained for seconds or not at all, which changes the sizes
and not the speeds. The CPU codes a smaller part of the same data.
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import bitfold
from bitfold.coding.store.model_file import ModelFile
from bitfold.coding.store.model_names import read_model
from bitfold.models.base import Batch

type CodecFunctions = tuple[Callable, Callable]

# The published config.json of SmolLM2-135M, less what does not affect speed.
SMOLLM2_CONFIG = {
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
    "bos_token_id": 0,
    "eos_token_id": 0,
}


@dataclass(frozen=True)
class Benchmark:
    """`create_codec(device)` returns the functions `encode(data)` and `decode(blob, data)`."""

    title: str
    unit: str
    unit_size: float  # In elements of `data`.
    data: object
    cpu_size: int
    create_codec: Callable
    warm_up_size: int | None = None  # By default, all of `data`.


def generate_text(size: int) -> np.ndarray:
    """Return uint8 words under a Zipf law."""
    random = np.random.default_rng(0)
    letters = np.frombuffer(b"etaoinshrdlucmfw", np.uint8)
    words = [random.choice(letters, random.integers(1, 6)).tobytes() for _ in range(20_000)]
    text = b" ".join(words[rank % len(words)] for rank in random.zipf(1.2, 1 << 20).tolist())
    return np.resize(np.frombuffer(text, np.uint8), size)


def train_model(model: Any, examples: np.ndarray, batch_size: int) -> ModelFile:
    """Return the file of `model`, trained just enough to make its data smaller."""
    optimizer = torch.optim.Adam(model.cuda().parameters(), 2e-3)
    examples = torch.from_numpy(examples[: 100 * batch_size].astype(np.int64)).cuda()
    for batch in examples.split(batch_size):
        optimizer.zero_grad()
        (model.loss(Batch(batch, None)).bits / batch.numel()).backward()
        optimizer.step()
    return ModelFile.from_model(model.cpu().eval())


def create_file_codec(file: ModelFile, device: str, **options: Any) -> CodecFunctions:
    """Return functions that code whole files."""
    codec = bitfold.Codec(file, device)
    is_bytes = codec.engine.domain == "bytes"

    def decode(blob: bytes, _data: Any) -> np.ndarray:
        restored = codec.decompress(blob)
        return np.frombuffer(restored, np.uint8) if is_bytes else restored

    return lambda data: codec.compress(data.tobytes() if is_bytes else data, **options), decode


def create_byte_benchmark(name: str, model_class: type, size: int) -> Benchmark:
    """Return the benchmark of a model of bytes on `size` bytes of text."""
    data = generate_text(size)
    file = train_model(model_class(), data.reshape(-1, 128), 32)
    create_codec = partial(create_file_codec, file, coder="parallel_ans")
    return Benchmark(f"`{name}`, {size >> 20} MiB", "MB", 1e6, data, 1 << 19, create_codec, 1 << 24)


def create_gru_benchmark(_arguments: argparse.Namespace) -> Benchmark:
    """Return the benchmark of the default GRU."""
    from bitfold.models.rnn import RecurrentModel

    return create_byte_benchmark("gru", RecurrentModel, 1 << 26)


def create_transformer_benchmark(_arguments: argparse.Namespace) -> Benchmark:
    """Return the benchmark of the default transformer."""
    from bitfold.models.transformer import TransformerModel

    return create_byte_benchmark("transformer", TransformerModel, 1 << 24)


def write_random_language_model(directory: str, text: np.ndarray) -> None:
    """Write SmolLM2-135M's architecture with random weights, and a tokenizer of `text`."""
    import tokenizers
    import transformers

    config = transformers.AutoConfig.for_model("llama", **SMOLLM2_CONFIG)
    transformers.AutoModelForCausalLM.from_config(config).bfloat16().save_pretrained(directory)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=config.vocab_size, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text[: 1 << 20].tobytes().decode()], trainer)
    tokenizer.save(str(Path(directory, "tokenizer.json")))


def create_language_model_benchmark(arguments: argparse.Namespace) -> Benchmark:
    """Return the benchmark of `--language-model`, or of random weights."""
    data = generate_text(4_000_000)
    with tempfile.TemporaryDirectory() as directory:
        if not arguments.language_model:
            write_random_language_model(directory, data)
        file = read_model(arguments.language_model or f"hf:{directory}")

    def create_codec(device: str) -> CodecFunctions:
        """Calls the engine, since a file would store what random weights do not compress."""
        codec = bitfold.Codec(file, device)
        options = codec.options(coder="parallel_ans")
        return (
            lambda block: codec.engine.encode(block, options).payload,
            lambda payload, block: codec.engine.decode(payload, block.shape, options),
        )

    name = arguments.language_model or "SmolLM2-135M with random weights"
    return Benchmark(f"{name}, 4 MB", "KB", 1e3, data, 1500, create_codec)


def create_vae_benchmark(_arguments: argparse.Namespace) -> Benchmark:
    """Return the benchmark of the default VAE, on images of MNIST's size."""
    from bitfold.models.vae import VAE

    centers = np.random.default_rng(0).uniform(6, 22, (2, 100_000, 1, 1)).astype(np.float32)
    rows, columns = np.indices((28, 28), np.float32)
    distances = (rows - centers[0]) ** 2 + (columns - centers[1]) ** 2
    data = np.clip(400 - 10 * distances, 0, 255).astype(np.uint8)
    file = train_model(VAE(item_shape=(28, 28)), data, 64)
    create_codec = partial(create_file_codec, file)
    title = "`vae`, 100,000 images of 28×28"
    return Benchmark(title, "images", 1, data, 10_000, create_codec, 10_000)


def create_symbols_benchmark(_arguments: argparse.Namespace) -> Benchmark:
    """Return the benchmark of symbols that each have their own normal distribution."""
    from bitfold.models.distributions import Normal

    size = 10**8
    mean, log_scale = 10 * torch.randn(size, device="cuda"), torch.rand(size, device="cuda")
    data = (mean + log_scale.exp() * torch.randn_like(mean)).round().int()

    def create_codec(device: str) -> CodecFunctions:
        def get_distribution(symbols: torch.Tensor) -> Normal:
            return Normal(mean[: len(symbols)].to(device), log_scale[: len(symbols)].to(device))

        return (
            lambda symbols: bitfold.encode_symbols(symbols.to(device), get_distribution(symbols)),
            lambda blob, symbols: bitfold.decode_symbols(blob, get_distribution(symbols)),
        )

    title = "`encode_symbols`, 10⁸ symbols"
    return Benchmark(title, "million", 1e6, data, 10**7, create_codec)


def measure_round_trip(codec: CodecFunctions, data: Any) -> tuple[float, float]:
    """Return the seconds of encoding and of decoding."""
    (encode, decode), start_time = codec, time.perf_counter()
    blob = encode(data)
    encoded_time = time.perf_counter()
    restored = decode(blob, data)
    torch.cuda.synchronize()
    decoded_time = time.perf_counter()
    if not (restored.to(data.device) == data if torch.is_tensor(data) else restored == data).all():
        sys.exit("the decoded data differs from the input")
    return encoded_time - start_time, decoded_time - encoded_time


def main() -> None:
    """Print the row of the named benchmark."""
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("name")
    parser.add_argument("--language-model", default="")
    parser.add_argument("--wait", action="store_true", help="read a line before measuring")
    arguments = parser.parse_args()
    benchmark = globals()[f"create_{arguments.name}_benchmark"](arguments)
    cpu_codec, cpu_data = benchmark.create_codec("cpu"), benchmark.data[: benchmark.cpu_size]
    measure_round_trip(cpu_codec, cpu_data[:16])
    os.environ.setdefault("BITFOLD_DEVICE_MODE", "fused")
    gpu_codec = benchmark.create_codec("cuda")
    first_seconds, _ = measure_round_trip(gpu_codec, benchmark.data[: benchmark.warm_up_size])
    if arguments.wait:
        print(flush=True)
        sys.stdin.readline()
    rates = [
        f"{len(data) / benchmark.unit_size / seconds:,.2f} {benchmark.unit}/s"
        for codec, data in ((gpu_codec, benchmark.data), (cpu_codec, cpu_data))
        for seconds in measure_round_trip(codec, data)
    ]
    print("|", " | ".join([benchmark.title, *rates, f"{first_seconds:.0f} s"]), "|")


if __name__ == "__main__":
    main()
