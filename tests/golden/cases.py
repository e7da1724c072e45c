"""Every golden file, by its model and its name: how it is written, and what it must restore.

A golden file is never changed or deleted. If it fails, users' files fail with it.

This module has the cases of the first release. Each module `cases_*.py` may add to them:
    CASES: `{model: {file name: case}}`.
    DECODE_ONLY: `{"model/file name": reason}`, for files that the encoder no longer reproduces.
    THROUGH_LIBRARIES: The `"model/file name"` of its files that hold DEFLATE or LZMA2 output.
    PRETRAINED: The names of its models that are Hugging Face directories.
    MODEL_WRITERS: `{model: function(directory)}`, which creates a missing model directory.
"""

import importlib
import lzma
import zlib
from functools import partial

import numpy as np
from golden import inputs
from golden.case_types import (
    FILES,
    OWN_MODULE,
    SHIPPED,
    Members,
    OnDisk,
    Records,
    Value,
    get_model_path,  # noqa: F401
    load_codec,
)
from golden.inputs import (
    draw_skewed,
    generate_image,
    generate_repeated_text,
    generate_spots,
    generate_text,
)

from bitfold.coding.store.model_file import ModelFile
from bitfold.coding.store.model_names import read_model

OPERATIONS = FILES / "operations.txt"  # Users' models may use any exact operation.
IDENTITIES = FILES / "identities.txt"  # Of the golden checkpoints, frozen by later revisions.
PRETRAINED = ("llama", "gpt2")

# Files hold the output of DEFLATE and LZMA2, which differs between builds of their libraries.
_SAMPLE = generate_text(3000)
_HAS_SAME_LIBRARIES = (
    zlib.crc32(zlib.compress(_SAMPLE, 9)),
    zlib.crc32(lzma.compress(_SAMPLE, preset=2)),
) == (0xA1CCD535, 0xC2814089)
_LIBRARY_DEPENDENT_FILES = {
    "adaptive/old-npy.bf",
    "vae/folder.bf",
    "vae/directory.bf",
    "photo/metadata.bf",
    "photo/palette.bf",
    "hyperprior/alpha.bf",
}


def read_stored_digests():
    """Of each exact operation's results, by the name of its case."""
    lines = (line.split(maxsplit=1) for line in OPERATIONS.read_text().splitlines())
    return {name: digest for digest, name in lines}


def _create_cases_by_coder(make, coders, **options):
    return {f"{coder}.bf": Value(make, {"coder": coder, **options}) for coder in coders.split()}


_STREAM_CODERS = "range ans"
_ALL_CODERS = "range ans huffman shannon"
_LATENT_CODERS = "bits_back two_part"
_SHORT_TEXT = partial(generate_text, 150)
_QUALITY = {"quality": 60}

CASES = {
    "text": {
        **_create_cases_by_coder(inputs.generate_all_bytes, _ALL_CODERS),
        "two-groups.bf": Value(partial(generate_repeated_text, 62_000)),
        "many-lanes.bf": Value(partial(generate_repeated_text, 2**21 + 600), large=True),
    },
    "text-1": {
        **_create_cases_by_coder(inputs.generate_all_bytes, _ALL_CODERS),
        "large.bf": Value(partial(generate_repeated_text, 250_000), large=True),
    },
    "records": {
        "range.bf": Value(inputs.generate_all_bytes),
        "checked.hex": Records(check=True),
        "unchecked.hex": Records(check=False),
    },
    "gru": {
        **_create_cases_by_coder(_SHORT_TEXT, _ALL_CODERS),
        "lanes.bf": Value(partial(generate_text, 2049), large=True),
    },
    "lstm": _create_cases_by_coder(
        lambda: draw_skewed((9, 11), 1100, 1).astype(">i4"), _ALL_CODERS
    ),
    "transformer": {
        **_create_cases_by_coder(_SHORT_TEXT, _ALL_CODERS),
        "lanes.bf": Value(partial(generate_text, 4097)),
    },
    "markov": {
        **_create_cases_by_coder(inputs.generate_all_bytes, _ALL_CODERS),
        "lanes.bf": Value(partial(generate_text, 3 * 8192 + 1)),
        "stored.bf": Value(partial(inputs.generate_noise, 100, "stored")),
        "empty.bf": Value(bytes),
        "members.bf": Members(),
        "embedded.bf": OnDisk(
            "text", lambda path: path.write_bytes(generate_text(200)), embed_model=True
        ),
    },
    "adaptive": {
        **_create_cases_by_coder(lambda: draw_skewed(500, 300, 1).astype("<u2"), _ALL_CODERS),
        "lanes.bf": Value(lambda: draw_skewed(2 * 8192 + 1, 300, 2)),
        "stored.bf": Value(lambda: inputs.draw_integers(20, 300, "stored")),
        "empty.bf": Value(lambda: np.zeros((3, 0), bool)),
        "npy.bf": OnDisk(
            "a.npy", partial(inputs.write_npy, array=draw_skewed(99, 300, 3), alignment=64)
        ),
        "old-npy.bf": OnDisk(
            "a.npy", partial(inputs.write_npy, array=draw_skewed(99, 300, 3), alignment=16)
        ),
    },
    "hmm": {
        **_create_cases_by_coder(partial(generate_text, 400), f"{_ALL_CODERS} bits_back"),
        "lanes.bf": Value(partial(generate_text, 2 * 8192 + 1), {"coder": "bits_back"}),
    },
    "vae": {
        **_create_cases_by_coder(partial(generate_spots, 40), _LATENT_CODERS),
        "item.bf": Value(lambda: generate_spots(1)[0]),
        "idx.bf": OnDisk("a.idx", partial(inputs.write_idx, array=generate_spots(5))),
        "folder.bf": OnDisk("folder", inputs.write_image_directory),
    },
    "binary": _create_cases_by_coder(lambda: generate_spots(40) > 100, _LATENT_CODERS),
    "hierarchical_vae": _create_cases_by_coder(
        partial(generate_spots, 20, channels=3), _LATENT_CODERS
    ),
    "photo": {
        **_create_cases_by_coder(partial(generate_image, 21, 30), _STREAM_CODERS),
        "max-error.bf": Value(partial(generate_image, 21, 30, 4), {"max_error": 2}),
        "grey.bf": Value(lambda: generate_image(20, 20, 1)[..., 0]),
        "grey-as-colour.bf": Value(lambda: generate_image(20, 20, 1).repeat(3, 2)),
        "grey-and-alpha.bf": Value(partial(generate_image, 20, 20, 2)),
        "two-levels.bf": Value(partial(inputs.generate_bands, 20, 20), {"max_error": 3}),
        "folded.bf": Value(partial(generate_image, 2049, 2, 1)),
        "two-strips.bf": Value(partial(inputs.generate_bands, 2050, 1024)),
        "two-blocks.bf": Value(partial(np.full, (4097, 4096), 7, np.uint8), large=True),
        "metadata.bf": OnDisk("a.png", inputs.write_png),
        "palette.bf": OnDisk("a.png", inputs.write_palette_png),
    },
    "hyperprior": {
        **_create_cases_by_coder(partial(generate_image, 33, 40), _STREAM_CODERS, **_QUALITY),
        "alpha.bf": Value(partial(generate_image, 30, 30, 4), _QUALITY),
        "two-tiles.bf": Value(lambda: generate_image(9, 770, 1)[..., 0], _QUALITY),
    },
    "autoregressive": {
        **_create_cases_by_coder(partial(draw_skewed, 40, 5, 1), _ALL_CODERS, given=2),
        "two-groups.bf": Value(partial(draw_skewed, 256 * 128 + 1, 5, 2), {"given": 1}, large=True),
    },
    "latent": _create_cases_by_coder(
        partial(draw_skewed, (40, 12), 5, 1), _LATENT_CODERS, given=inputs.draw_integers(40, 3, 1)
    ),
    "llama": _create_cases_by_coder(lambda: generate_text(100) + b"\xff\0", _ALL_CODERS),
    "gpt2": {"range.bf": Value(lambda: generate_text(100) + b"\xff\0")},
}
TRAINED = [model for model in CASES if model not in PRETRAINED + SHIPPED]
DECODE_ONLY = {}
MODEL_WRITERS = {}

for _path in sorted(FILES.parent.glob("cases_*.py")):
    _module = vars(importlib.import_module(f"golden.{_path.stem}"))
    for _model, _cases in _module.get("CASES", {}).items():
        _duplicates = CASES.setdefault(_model, {}).keys() & _cases.keys()
        assert not _duplicates, f"{_path.name} redefines {sorted(_duplicates)} of {_model}"
        CASES[_model] |= _cases
    DECODE_ONLY |= _module.get("DECODE_ONLY", {})
    _LIBRARY_DEPENDENT_FILES |= set(_module.get("THROUGH_LIBRARIES", ()))
    MODEL_WRITERS |= _module.get("MODEL_WRITERS", {})
    PRETRAINED += tuple(_module.get("PRETRAINED", ()))


def verify_model_files(model, large=True):
    """Decode and re-encode a model's files."""
    for name, case in CASES[model].items():
        if case.large and not large:
            continue
        name = f"{model}/{name}"
        assert case.read(load_codec(model), FILES / name), f"{name} restores something else"
        if name not in DECODE_ONLY and (
            _HAS_SAME_LIBRARIES or name not in _LIBRARY_DEPENDENT_FILES
        ):
            assert case.write(model) == (FILES / name).read_bytes(), f"{name} is written otherwise"


def freeze_checkpoint(model):
    """Return the model in a golden checkpoint, and a new freeze of its float weights."""
    stored = read_model(FILES / model / "best.ckpt", [OWN_MODULE])
    return stored, ModelFile.from_model(stored.float_model())


def find_pinned_identity(model, stored, revision):
    """Return the identity of the golden checkpoint `stored` under `revision`, or None."""
    if revision == stored.revision:
        return stored.identity.hex()
    lines = IDENTITIES.read_text().splitlines() if IDENTITIES.exists() else []
    return dict(line.rsplit(maxsplit=1) for line in lines).get(f"{model} {revision}")


def verify_quantizer(model):
    """Each revision of a family freezes the same float weights to one pinned identity."""
    stored, refrozen = freeze_checkpoint(model)
    expected = find_pinned_identity(model, stored, refrozen.revision)
    assert expected, f"{model} has no identity for revision {refrozen.revision}: run golden.write"
    assert refrozen.identity.hex() == expected, (
        f"{model} freezes to {refrozen.identity.hex()}; expected {expected}: raise its revision"
    )
