"""The model file: a family's name, the constructor's arguments and the weights.

A model file fixes how its model codes. It holds the frozen weights, also inside a checkpoint, so
loading never runs a quantizer. It holds every argument, so loading uses no default.

Loading reads only JSON and arrays. torch is imported only when a float model is requested.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy

from bitfold.coding.container import IDENTITY_BYTES
from bitfold.coding.engine import Engine
from bitfold.coding.exact.matrices import ArraySpecs
from bitfold.coding.registry import FAMILIES, get_class_path, get_family_name
from bitfold.coding.store.user_classes import import_subclass, validate_import_allowed
from bitfold.errors import ConfigError, FormatError, ModelError, get_first_line
from bitfold.file_io.paths import PathLike, write_atomically

FORMAT_VERSION = 1
METADATA_KEY = "bitfold"  # In a model file's metadata, and in a checkpoint.
_ARGUMENT_ERRORS = ConfigError, TypeError, ValueError, RuntimeError, LookupError, ArithmeticError
_METADATA_ERRORS = ValueError, LookupError, TypeError, RecursionError
_MALFORMED_MESSAGE = "the model is damaged: its description is malformed"

type Arrays = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class ModelFile:
    """Everything that coding needs, and the float weights unless they were stripped.

    Attributes:
        family: A key of `registry.FAMILIES`.
        revision: The family's `Engine.revision` when the model was frozen.
        arguments: Every argument of the model's constructor.
        frozen: The arrays that the engine codes with.
        float_weights: The state dict as trained, or None.
    """

    family: str
    revision: int
    arguments: dict[str, Any]
    frozen: Arrays
    float_weights: Arrays | None = None
    model_class: str | None = None  # `module:Class`, for a user-defined model only.
    public_name: str = ""  # Of a model that is fetched by name. Compressed files record it.
    # Of a user's or a pretrained model. It is no part of the identity, and old files lack it.
    long_probe: bytes = b""

    @classmethod
    def from_model(cls, model: Any) -> ModelFile:
        """Freeze the trained `model`, or raise `ModelError` if it cannot be stored."""
        description = describe_model(model)
        float_weights = to_arrays(model.state_dict())
        for name, array in float_weights.items():
            if np.isnan(array).any():
                raise ModelError(f"{get_class_path(type(model))} has NaN in its weights {name}")
        family, was_training, long_probe = FAMILIES[description["family"]], model.training, b""
        try:
            frozen = family.freeze(model.eval())
            if family.user_defined:
                from bitfold.coding.engines.frozen_modules import probe_live_model  # Imports torch.

                long_probe = probe_live_model(model, family.load_engine_class().get_probes())
        finally:
            model.train(was_training)
        frozen = {name: np.array(array, order="C") for name, array in frozen.items()}
        return cls(**description, frozen=frozen, float_weights=float_weights, long_probe=long_probe)

    @cached_property
    def identity(self) -> bytes:
        """A hash of everything that determines the coded bytes."""
        description = [self.family, self.revision, self._stored_arguments]
        digest = hashlib.sha256(_to_json(description).encode())
        for name, array in sorted(self.frozen.items()):
            digest.update(_to_json([name, array.dtype.str, array.shape]).encode())
            digest.update(array.tobytes())
        return digest.digest()[:IDENTITY_BYTES]

    @property
    def _stored_arguments(self) -> dict[str, Any]:
        implied = FAMILIES[self.family].added_arguments.items()
        return dict(pair for pair in self.arguments.items() if pair not in implied)

    def replace_fields(self, **fields: Any) -> Self:
        """Return a copy with new values for `fields`."""
        return replace(self, **fields)

    def create_engine(self, device: str) -> Engine:
        """Load the model on `device`.

        Raises:
            ModelError: The arguments or the frozen arrays are not valid for the family.
        """
        return FAMILIES[self.family].load_engine_class()(self, device)

    def strip_weights(self) -> ModelFile:
        """Return a copy without the float weights, which only evaluation needs."""
        return replace(self, float_weights=None)

    def to_bytes(self) -> bytes:
        """Return the safetensors file. A model that is loaded by name raises `ModelError`."""
        if self.public_name:
            raise ModelError(f"{self.public_name} is loaded by its name, and has no model file")
        tensors = {f"frozen/{name}": array for name, array in self.frozen.items()}
        tensors |= {f"float/{name}": array for name, array in (self.float_weights or {}).items()}
        metadata = {
            "format": FORMAT_VERSION,
            "identity": self.identity.hex(),
            "family": self.family,
            "revision": self.revision,
            "arguments": self._stored_arguments,
            "model_class": self.model_class,
        }
        if self.long_probe:
            metadata["long_probe"] = self.long_probe.hex()
        return safetensors.numpy.save(tensors, {METADATA_KEY: _to_json(metadata)})

    def save(self, path: PathLike) -> None:
        """Write the safetensors file to `path` atomically, or raise `OutputError`."""
        data = self.to_bytes()
        with write_atomically(path) as file:
            file.write(data)

    def validate_tensor_specs(self, types: ArraySpecs) -> None:
        """Raise `ModelError` unless the frozen arrays have exactly these names and `types`."""
        _validate_specs(
            {name: (array.shape, array.dtype.name) for name, array in self.frozen.items()},
            {name: (tuple(shape), np.dtype(dtype).name) for name, (shape, dtype) in types.items()},
        )

    @contextmanager
    def wrap_argument_errors(self) -> Iterator[None]:
        """Convert an error that the stored arguments cause within the context to `ModelError`."""
        try:
            yield
        except _ARGUMENT_ERRORS as error:
            raise ModelError(
                f"the model's arguments are not valid for {self.model_class or self.family}: "
                + get_first_line(error)
            ) from error

    def build_model(self) -> Any:
        """Construct the model with new weights, or raise `ModelError` for invalid arguments.

        This allocates the weights, so validate the stored shapes against `build_meta_model` first.
        """
        import torch

        model_class = FAMILIES[self.family].load_model_class()
        if self.model_class is not None:
            model_class = import_subclass(self.model_class, model_class)
        with self.wrap_argument_errors(), torch.random.fork_rng(devices=[]):
            model = model_class(**self.arguments).eval()
        # A user's class may gain an argument, since the probe verifies that its outputs stay.
        missing_arguments = model.arguments.keys() - self.arguments.keys()
        if missing_arguments and self.model_class is None:
            raise ModelError(f"the model lacks the argument {min(missing_arguments)!r}")
        return model

    def build_meta_model(self) -> Any:
        """Construct the model on the meta device, which gives its shapes without allocating."""
        import torch

        with torch.device("meta"):
            return self.build_model()

    def float_model(self) -> Any:
        """Return the model as trained. Raise `ModelError` if its weights are absent or invalid."""
        import torch

        if self.float_weights is None:
            raise ModelError("this model's float weights were stripped: use a full export")
        # A user's constructor is trusted, and need not run on the meta device.
        template = self.build_model() if self.model_class else self.build_meta_model()
        _validate_specs(
            {name: array.shape for name, array in self.float_weights.items()},
            {name: tuple(tensor.shape) for name, tensor in template.state_dict().items()},
        )
        model = template if self.model_class else self.build_model()
        model.load_state_dict(
            {name: torch.tensor(array) for name, array in self.float_weights.items()}
        )
        return model


def describe_model(model: Any) -> dict[str, Any]:
    """Return what a model file records about `model` beside its weights.

    Raises:
        ModelError: `model` has no family, or an argument that is not a JSON value.
    """
    name = get_family_name(model)
    family, path = FAMILIES[name], get_class_path(type(model))
    try:
        arguments = json.loads(_to_json(model.arguments))
    except (TypeError, ValueError) as error:
        raise ModelError(f"{path} takes an argument that is not a JSON value: {error}") from error
    return {
        "family": name,
        "revision": family.load_engine_class().revision,
        "arguments": arguments,
        "model_class": path if family.user_defined else None,
    }


def parse_model(data: bytes, allow_import: Collection[str] = ()) -> ModelFile:
    """Parse the untrusted result of `ModelFile.to_bytes`.

    Args:
        data: The safetensors file.
        allow_import: The modules from which a user-defined model class may be imported.

    Raises:
        FormatError: `data` is not a model file, or is of a newer format or revision.
        ModelError: It is damaged, or its class is in a module that is not allowed.
    """
    match metadata := _parse_metadata(data):
        case {"format": int(version)} if version > FORMAT_VERSION:
            raise FormatError(
                f"model format {version} is newer than this bitfold reads: upgrade it"
            )
        case {
            "format": 1,
            "identity": str(identity),
            "family": str(name),
            "revision": int(revision),
            "arguments": dict(arguments),
            "model_class": str() | None as model_class,
        } if revision >= 1 and (name not in FAMILIES or FAMILIES[name].exportable):
            family = FAMILIES.get(name)
        case _:
            raise ModelError(_MALFORMED_MESSAGE)
    if family is None or revision > family.load_engine_class().revision:
        raise FormatError(
            f"this bitfold does not know revision {revision} of the family {name!r}: upgrade it"
        )
    if family.user_defined != (model_class is not None):
        raise ModelError(_MALFORMED_MESSAGE)
    try:
        long_probe = bytes.fromhex(metadata.get("long_probe", ""))
    except (TypeError, ValueError) as error:
        raise ModelError(_MALFORMED_MESSAGE) from error
    if long_probe and model_class is None:
        raise ModelError(_MALFORMED_MESSAGE)
    if model_class is not None:
        validate_import_allowed(model_class, allow_import)
    try:
        tensors = safetensors.numpy.load(data)
    except (safetensors.SafetensorError, KeyError, ValueError, TypeError) as error:
        raise ModelError(f"the model is truncated or damaged: {get_first_line(error)}") from error
    frozen, float_weights = (
        filter_by_prefix("frozen/", tensors),
        filter_by_prefix("float/", tensors) or None,
    )
    arguments = {**family.added_arguments, **arguments}
    model_file = ModelFile(
        name, revision, arguments, frozen, float_weights, model_class, long_probe=long_probe
    )
    if model_file.identity.hex() != identity:
        raise ModelError("the model is damaged: its weights do not match its identity")
    return model_file


def read_declared_identity(path: Path) -> str:
    """Return the identity in the metadata of the model file `path`, or "" for any other file."""
    if not path.is_file():
        return ""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            return str(json.loads(file.metadata()[METADATA_KEY])["identity"])
    except (safetensors.SafetensorError, OSError, *_METADATA_ERRORS):
        return ""


def _parse_metadata(data: bytes) -> Any:
    """Parse the metadata directly: safetensors offers it only for a path, not for bytes."""
    try:
        header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
        return json.loads(header["__metadata__"][METADATA_KEY])
    except _METADATA_ERRORS as error:
        raise FormatError("not a bitfold model or checkpoint") from error


def to_arrays(state: Mapping[str, Any]) -> Arrays:
    """Copy the tensors of `state`. numpy has no bfloat16, so 16-bit floats become float32."""
    import torch

    return {
        name: np.array(
            (
                tensor.float()
                if tensor.is_floating_point() and tensor.element_size() < 4
                else tensor
            ).numpy(force=True),
            order="C",
        )
        for name, tensor in state.items()
        if isinstance(tensor, torch.Tensor) and not torch.nn.parameter.is_lazy(tensor)
    }


def filter_by_prefix(prefix: str, mapping: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `mapping` whose keys start with `prefix`, with the prefix removed."""
    return {name[len(prefix) :]: item for name, item in mapping.items() if name.startswith(prefix)}


def _validate_specs(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> None:
    for name in sorted(actual.keys() | expected.keys()):
        if actual.get(name) != expected.get(name):
            raise ModelError(
                f"the model's weights do not fit its arguments: {name!r} should be "
                f"{expected.get(name, 'absent')}, and is {actual.get(name, 'absent')}"
            )


def _to_json(value: Any) -> str:
    return json.dumps(value, sort_keys=True, separators=(",", ":"))
