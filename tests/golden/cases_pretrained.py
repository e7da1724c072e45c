"""Long-context files of every architecture that docs/guides/language_models.md lists.

The first release wrote each model's two files: one under transformers 5.0.0, which computes rotary
angles by a matrix product, and one under 5.27.1, which computes them elementwise. The versions of
transformers that pyproject.toml allows must decode all of them. Those two files cannot be written
again. Each `probe.bf` has a header with a long probe, and so fixes the definition of that probe.
"""

from functools import partial

from golden.case_types import Value
from golden.inputs import draw_integers, draw_skewed, generate_text

VOCABULARY_SIZE = 120
LIBRARY_VERSIONS = ("5.0.0", "5.27.1")

_GROUPED = {"num_key_value_heads": 1, "intermediate_size": 12}
_WIDE_HEADS = _GROUPED | {"head_dim": 16}  # Twice hidden_size / num_attention_heads.
_MIXED_WINDOWS = _WIDE_HEADS | {
    "num_hidden_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 40,
    "query_pre_attn_scalar": 16,
}
# The config of each model_type, beyond the common arguments of `write_language_model`.
ARCHITECTURES = {
    "llama": _GROUPED,
    "gpt2": {},
    "qwen2": _GROUPED,
    "qwen3": _WIDE_HEADS,
    "mistral": _GROUPED | {"sliding_window": 40},
    "gemma2": _MIXED_WINDOWS,
    "gemma3_text": _MIXED_WINDOWS | {"sliding_window": 512},  # The smallest that is published.
    "phi": _GROUPED,
    "olmo2": _GROUPED,
    "opt": {"ffn_dim": 12, "word_embed_proj_dim": 16, "init_std": 0.3},
    "gpt_neox": {"intermediate_size": 12, "rotary_pct": 0.5},
    "gptj": {"rotary_dim": 4, "n_inner": 12},
    "bloom": {},
}


def write_language_model(model_type, directory, **overrides):
    """Save a tiny untrained model of `model_type` and its tokenizer to `directory`."""
    import tokenizers
    import torch
    import transformers

    arguments = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    arguments |= {"vocab_size": VOCABULARY_SIZE, "max_position_embeddings": 512}
    arguments |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    arguments |= {"initializer_range": 0.3, **ARCHITECTURES[model_type], **overrides}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **arguments)
    network = transformers.AutoModelForCausalLM.from_config(config)
    network.to(torch.bfloat16).save_pretrained(directory)
    (directory / "generation_config.json").unlink()
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=VOCABULARY_SIZE, show_progress=False)
    tokenizer.train_from_iterator([generate_text(5000, seed=0).decode()], trainer)
    tokenizer.save(str(directory / "tokenizer.json"), pretty=False)


def get_long_text(model_type):
    """Return the input of the released files: 510 tokens for Llama, and 117 for the others."""
    return generate_text(1225 if model_type == "llama" else 305)


PRETRAINED = tuple(f"long-{model_type}" for model_type in ARCHITECTURES)
MODEL_WRITERS = {
    f"long-{model_type}": partial(write_language_model, model_type) for model_type in ARCHITECTURES
}
CASES = {
    f"long-{model_type}": {
        **{
            f"transformers-{version}.bf": Value(partial(get_long_text, model_type))
            for version in LIBRARY_VERSIONS
        },
        "probe.bf": Value(partial(generate_text, 30)),
    }
    for model_type in ARCHITECTURES
} | {
    "autoregressive": {"probe.bf": Value(partial(draw_skewed, 40, 5, 1), {"given": 2})},
    "latent": {
        "probe.bf": Value(partial(draw_skewed, (40, 12), 5, 1), {"given": draw_integers(40, 3, 1)})
    },
}

_RELEASED_FILES = {
    "llama": "range ans huffman shannon",
    "gpt2": "range",
    "autoregressive": "range ans huffman shannon two-groups",
    "latent": "bits_back two_part",
    **dict.fromkeys(PRETRAINED, "transformers-5.0.0 transformers-5.27.1"),
}
DECODE_ONLY = {
    f"{model}/{stem}.bf": "the header now has a long probe"
    for model, stems in _RELEASED_FILES.items()
    for stem in stems.split()
}
