"""Writes the golden models and files that are missing, and never touches one that exists.

Run it in the directory `tests`, as `python -m golden.write [MODEL ...]`. Without a MODEL, it
writes the files of every model and the digests of new exact operations.
"""

import argparse
import tempfile
from pathlib import Path

import exact_cases
import numpy as np
import torch
from golden import inputs
from golden.case_types import FILES, OWN_MODULE, load_codec
from golden.cases import (
    CASES,
    IDENTITIES,
    MODEL_WRITERS,
    OPERATIONS,
    PRETRAINED,
    find_pinned_identity,
    freeze_checkpoint,
    read_stored_digests,
)
from PIL import Image

from bitfold import configs
from bitfold.coding.store.checkpoints import read_checkpoint
from bitfold.coding.store.model_names import read_model
from bitfold.training.run import train

_TEXT = "model.embedding=32 model.hidden=16 model.hashed_rows=64 data.batch_size=4 data.length=32"
_WINDOWS = "data.batch_size=8 data.length=32 optimizer.lr=0.03"
_ITEMS = "model.width=4 model.depth=1 model.head_sizes=[8] data.batch_size=16 optimizer.lr=0.02"
_PAIRS = f"experiment=gru data=dataset data.train={{_target_:{OWN_MODULE}.pairs}} data.given=true"

# The training data, and the rest of the command. Between them, the models take every branch.
RECIPES = {
    "text": (
        "text",
        f"experiment=text {_TEXT} model.counts=[order0,order1,order3,order6,word,above] "
        "model.ngrams=[order2,order4,order5,order8,order12,order24,words2,words3,skip_word,"
        "skip_byte] model.matches=[order16] model.local_matches=[shape]",
    ),
    "records": ("text", f"experiment=records {_TEXT} model.local_matches=[order2]"),
    "gru": ("text", f"experiment=gru model.width=6 model.embedding=4 {_WINDOWS}"),
    "lstm": (
        "1100",
        f"experiment=gru model.cell=lstm model.width=2 model.embedding=2 model.depth=2 {_WINDOWS} "
        "data.alphabet_size=1100",
    ),
    "transformer": (
        "text",
        f"experiment=transformer {_WINDOWS} model.width=8 model.depth=1 model.heads=2 "
        "model.window=8",
    ),
    "markov": ("text", "experiment=markov model.order=2"),
    "adaptive": ("300", "experiment=markov model.order=1 model.adaptive=true"),
    "hmm": ("text", "experiment=hmm model.states=3 data.batch_size=8 data.length=32"),
    "vae": ("grey", f"experiment=vae model.latent_size=2 {_ITEMS}"),
    "binary": ("binary", f"experiment=vae model.latent_size=2 model.neighbours=0 {_ITEMS}"),
    "hierarchical_vae": (
        "colour",
        f"experiment=hierarchical_vae model.latent_sizes=[1,2] model.upper_width=4 {_ITEMS}",
    ),
    "photo": (
        "photos",
        "experiment=photo model.width=16 model.head_width=16 data.crop=16 data.batch_size=64",
    ),
    "hyperprior": (
        "photos",
        "experiment=hyperprior model.width=4 model.analysis_width=4 model.synthesis_width=4 "
        "model.synthesis_depth=1 data.crop=64 data.batch_size=2",
    ),
    "autoregressive": (None, f"{_PAIRS} ~model +model._target_={OWN_MODULE}.Replayed"),
    "latent": (None, f"{_PAIRS} ~model +model._target_={OWN_MODULE}.Labelled"),
}


def write_training_data(data_name, directory):
    path = directory / data_name
    if data_name == "text":
        path.write_bytes(inputs.generate_text(20_000, seed=0))
    elif data_name == "photos":
        path.mkdir()
        for seed in range(10, 14):
            Image.fromarray(inputs.generate_image(96, 96, seed=seed)).save(path / f"{seed}.png")
    else:
        gray, path = inputs.generate_spots(300, seed=0), path.with_suffix(".npy")
        stacks = {
            "grey": gray,
            "binary": gray > 100,
            "colour": inputs.generate_spots(300, 6, 3, seed=0),
        }
        np.save(
            path,
            stacks[data_name]
            if data_name in stacks
            else inputs.draw_skewed(5000, int(data_name), 0),
        )
    return path


def write_trained_model(model, directory):
    """A real run's checkpoint, less the optimiser's state, and its export."""
    data_name, command = RECIPES[model]
    data = [f"data.train={write_training_data(data_name, directory)}"] if data_name else []
    short = [f"run_dir={directory / 'run'}", "trainer.max_steps=60", "schedule.validations=1"]
    train(configs.compose("train", [*command.split(), *data, *short, "device=cpu"]))
    checkpoint = read_checkpoint(directory / "run/checkpoints/best.ckpt") | {"optimizer_states": []}
    file = read_model(directory / "run/model.safetensors", [OWN_MODULE])
    (FILES / model).mkdir(parents=True)
    torch.save(checkpoint, FILES / model / "best.ckpt")
    # The checkpoints have the float weights, so one model file that has them too will do.
    (file if model == "hmm" else file.strip_weights()).save(FILES / model / "model.safetensors")


def write_pretrained_model(model):
    """An untrained network: its tokens alone make text smaller."""
    import tokenizers
    import transformers

    llama, size = model == "llama", 120
    settings = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings |= {"vocab_size": size, "max_position_embeddings": 12, "initializer_range": 0.2}
    settings |= {"bos_token_id": 0, "eos_token_id": 0}
    settings |= {"num_key_value_heads": 1, "intermediate_size": 12} if llama else {}
    config = transformers.AutoConfig.for_model(model, **settings)
    network = transformers.AutoModelForCausalLM.from_config(config)
    network.to(torch.bfloat16 if llama else torch.float32).save_pretrained(FILES / model)
    (FILES / model / "generation_config.json").unlink()
    tokenizer, splitters = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers
    tokenizer.pre_tokenizer = splitters.Metaspace() if llama else splitters.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=size, show_progress=False)
    tokenizer.train_from_iterator([inputs.generate_text(5000, seed=0).decode()], trainer)
    tokenizer.save(str(FILES / model / "tokenizer.json"), pretty=False)


def write_model(model):
    """Create the directory of `model`."""
    if model in MODEL_WRITERS:
        MODEL_WRITERS[model](FILES / model)
    elif model in PRETRAINED:
        write_pretrained_model(model)
    elif model in RECIPES:
        with tempfile.TemporaryDirectory() as directory:
            write_trained_model(model, Path(directory))
    else:
        (FILES / model).mkdir()


def write_missing_files(model):
    if not (FILES / model).exists():
        write_model(model)
    for name, case in CASES[model].items():
        path = FILES / model / name
        if not path.exists():
            blob = case.write(model)
            if load_codec(model).engine.lossy:
                np.save(path.with_suffix(".npy"), load_codec(model).decompress(blob))
            path.write_bytes(blob)
            print(f"wrote {path.relative_to(FILES)}")


def append_missing_identity(model):
    """Pin what a new revision of the family makes of the model's checkpoint."""
    stored, refrozen = freeze_checkpoint(model)
    if find_pinned_identity(model, stored, refrozen.revision) is None:
        with IDENTITIES.open("a", newline="\n") as file:
            print(model, refrozen.revision, refrozen.identity.hex(), file=file)


def append_missing_digests():
    with OPERATIONS.open("a", newline="\n") as file:
        stored = read_stored_digests()
        for name, digest in exact_cases.compute_digests().items():
            if name not in stored:
                print(digest, name, file=file)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", choices=list(CASES), metavar="MODEL")
    models = parser.parse_args().models
    for model in models or CASES:
        write_missing_files(model)
        if (FILES / model / "best.ckpt").exists():
            append_missing_identity(model)
    if not models:
        append_missing_digests()


if __name__ == "__main__":
    main()
