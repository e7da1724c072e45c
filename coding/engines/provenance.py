"""Which code wrote a file, for models whose arithmetic is defined outside bitfold.

A user's class and the `transformers` library can change after a file is written. A block that
passes its frame check and then does not decode is a symptom of such a change, not of damage.
"""

from weakref import WeakKeyDictionary

from bitfold.coding.engine import Engine, Options, StoredModel
from bitfold.errors import BitfoldError, DamagedFileError, ModelError

# A pretrained model's public name ends with this separator and the version of the library.
LIBRARY_SEPARATOR = ", transformers "

_computed_probes: WeakKeyDictionary[StoredModel, bytes] = WeakKeyDictionary()


def get_library_version(public_name: str) -> str:
    """Return the version of `transformers` in `public_name`, or "" if it has no printable one."""
    _, separator, version = public_name.rpartition(LIBRARY_SEPARATOR)
    return version if separator and version.isprintable() else ""


def get_header_probe(model_file: StoredModel, engine: Engine) -> bytes:
    """Return the long probe that a header records, or b"" if it needs none.

    A header needs one if the model is pretrained, and so has no model file, or if it is a user's
    model whose model file has no long probe.
    """
    if model_file.model_class is None:
        return model_file.long_probe
    if model_file.long_probe:
        return b""
    if model_file not in _computed_probes:
        _computed_probes[model_file] = _compute_long_probe(model_file, engine)
    return _computed_probes[model_file]


def create_decoding_error(
    model_file: StoredModel, engine: Engine, options: Options, failure: str
) -> BitfoldError:
    """Build the error for a coded block that passed its frame check and does not decode.

    Args:
        file: The model that decoded the block.
        engine: The engine of `file`.
        options: The decoder's options, with `writer_model_name` and `writer_probe`.
        failure: The start of the message, which names the block and the symptom.

    Returns:
        A `ModelError` if changed code can be the cause, and otherwise a `DamagedFileError`.
    """
    if model_file.model_class is not None:
        return _create_user_model_error(model_file, engine, options, failure)
    if version := get_library_version(model_file.public_name):
        writer_version = get_library_version(options.writer_model_name) or "of an unknown version"
        versions = f"the file was written under transformers {writer_version}, and {version} is"
        if options.writer_probe not in (b"", model_file.long_probe):
            return ModelError(
                f"{failure}: the model changed, since its long probe differs; {versions} "
                "installed: decode it with the writer's version, unmodified"
            )
        if writer_version != version or not options.writer_probe:
            return ModelError(
                f"{failure}: its frame check passed, so the library may compute the model "
                f"differently; {versions} installed: decode it with the writer's version, "
                "unmodified"
            )
    return DamagedFileError(
        f"{failure}: the file is damaged" + ", or `given` differs" * engine.conditional
    )


def _create_user_model_error(
    model_file: StoredModel, engine: Engine, options: Options, failure: str
) -> BitfoldError:
    stored_probe, conditional = options.writer_probe, engine.conditional
    if stored_probe and stored_probe != _compute_long_probe(model_file, engine, stored_probe):
        return ModelError(
            f"{failure}: the model changed: the code of {model_file.model_class}, or "
            "a library that it "
            "calls, gives other outputs on the long probe than when the file was written; "
            "restore that code"
        )
    # With a matching long probe, the likeliest cause for a conditional model is its input.
    is_given_suspect = conditional and (stored_probe or model_file.long_probe)
    return (DamagedFileError if is_given_suspect else ModelError)(
        f"{failure}: its frame check passed, so {'`given` differs, or ' * conditional}the model "
        f"changed (the code or the limits of {model_file.model_class}, or a library that it calls) "
        "after the file was written"
    )


def _compute_long_probe(model_file: StoredModel, engine: Engine, reference: bytes = b"") -> bytes:
    from bitfold.coding.engines.frozen_modules import probe_model_file  # Imports torch.

    return probe_model_file(model_file, engine.get_probes(), reference)
