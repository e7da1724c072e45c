"""The table of model families. To add a family, add a row to `FAMILIES`.

A stored file names a row, never one of bitfold's classes, so classes can be renamed and moved.
"""

import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bitfold.coding.adapters import (
    BytesAdapter,
    ImageAdapter,
    InputAdapter,
    ItemsAdapter,
    RecordsAdapter,
    create_domain_adapter,
)
from bitfold.coding.engine import Engine
from bitfold.errors import ModelError


@dataclass(frozen=True)
class Family:
    """The parts of a model family. The model and the engine are imported on first use.

    Attributes:
        adapter: Creates the input adapter of a loaded engine.
        model: `module:Class`, relative to `bitfold.models`.
        engine: `module:Class`, relative to `bitfold.coding.engines`.
    """

    adapter: Callable[[Engine], InputAdapter]
    model: str
    engine: str
    options: tuple[str, ...] = ()  # The coding options that it takes beside those of all families.
    exportable: bool = True  # False: its models are read by name, and have no model file.
    user_defined: bool = False  # True: `model` is a base class, and the file names the subclass.
    # Arguments that the constructor gained after a release, each with the value that gives the old
    # behaviour. Files leave those values out, so old models keep their identity.
    added_arguments: Mapping[str, Any] = field(default_factory=dict)

    def load_model_class(self) -> Any:
        """Import and return the family's `Model` class."""
        return pkgutil.resolve_name(f"bitfold.models.{self.model}")

    def load_engine_class(self) -> type[Engine]:
        """Import and return the family's `Engine` class."""
        engine: type[Engine] = pkgutil.resolve_name(f"bitfold.coding.engines.{self.engine}")
        return engine

    def freeze(self, model: Any) -> dict[str, np.ndarray]:
        """Return the frozen arrays of a float `model`, with its short probe if it is a user's."""
        engine = self.load_engine_class()
        frozen = engine.freeze(model)
        if self.user_defined:
            from bitfold.coding.engines import frozen_modules  # Imports torch.

            probe = engine.get_probes().short
            frozen[frozen_modules.PROBE_ARRAY_NAME] = frozen_modules.probe_user_model(model, probe)
        return frozen


_LATENT_ENGINE = "latent:LatentEngine"

FAMILIES = {
    "text": Family(BytesAdapter, "text.model:TextModel", "text:TextEngine"),
    "records": Family(RecordsAdapter, "records:RecordsModel", "records:RecordsEngine"),
    "rnn": Family(create_domain_adapter, "rnn:RecurrentModel", "autoregressive:RecurrentEngine"),
    "transformer": Family(
        create_domain_adapter, "transformer:TransformerModel", "autoregressive:TransformerEngine"
    ),
    "markov": Family(create_domain_adapter, "markov.model:MarkovModel", "markov:MarkovEngine"),
    "hmm": Family(create_domain_adapter, "hmm:HiddenMarkovModel", "hmm:HiddenMarkovEngine"),
    "vae": Family(ItemsAdapter, "vae.model:VAE", _LATENT_ENGINE),
    "hierarchical_vae": Family(ItemsAdapter, "hierarchical_vae:HierarchicalVAE", _LATENT_ENGINE),
    "photo": Family(
        ImageAdapter, "photo.model:PhotoModel", "photo:PhotoEngine", options=("max_error",)
    ),
    "hyperprior": Family(
        ImageAdapter,
        "hyperprior.model:HyperpriorModel",
        "hyperprior:HyperpriorEngine",
        options=("quality", "psnr"),
    ),
    "pretrained": Family(
        BytesAdapter,
        "pretrained.model:PretrainedModel",
        "pretrained:PretrainedEngine",
        exportable=False,
    ),
    "autoregressive": Family(
        create_domain_adapter,
        "autoregressive:AutoregressiveModel",
        "autoregressive:AutoregressiveEngine",
        user_defined=True,
    ),
    "latent": Family(ItemsAdapter, "latent:LatentModel", _LATENT_ENGINE, user_defined=True),
}


def list_family_options() -> dict[str, str]:
    """Return each option in any `Family.options`, with the name of the first family that has it."""
    first_families: dict[str, str] = {}
    for name, family in FAMILIES.items():
        for option in family.options:
            first_families.setdefault(option, name)
    return first_families


def get_class_path(cls: type) -> str:
    """Return the `module:Class` of `cls`, as `pkgutil.resolve_name` reads it."""
    return f"{cls.__module__}:{cls.__qualname__}"


def get_family_name(model: object) -> str:
    """Return the family of `model`: its own if it is built in, or else that of its base class.

    Raises:
        ModelError: `model` belongs to no family.
    """
    class_paths = [get_class_path(cls) for cls in type(model).__mro__]
    for name, family in FAMILIES.items():
        if f"bitfold.models.{family.model}" in (
            class_paths if family.user_defined else class_paths[:1]
        ):
            return name
    raise ModelError(
        f"{class_paths[0]} must derive from bitfold.models.AutoregressiveModel or LatentModel"
    )
