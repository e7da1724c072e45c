"""Grouping of runs into experiments, and the display name of each experiment."""

import os
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import yaml

from bitfold.coding.store.model_file import ModelFile
from bitfold.coding.store.model_names import is_public_name
from bitfold.coding.store.run_directory import CONFIG_NAME, EXPORT_NAME, find_run_directory
from bitfold.configs.composition import MOVED_TARGETS, iter_dotted_items

_RUN_KEYS = ("seed", "run_dir", "resume")  # Config keys that may differ between repeated runs.

type Settings = dict[str, str]  # Maps a dotted config key to its value.


def name_experiments(model_files: Mapping[str, ModelFile]) -> dict[str, str]:
    """Map each path in `model_files` to a name that only runs of the same experiment share.

    A name consists of the run directories, the model family and the settings needed to distinguish
    it from the other experiments, for example `sweep (rnn, model.width=64)`.
    """
    settings = {
        path: _read_settings(Path(path), model_file) for path, model_file in model_files.items()
    }
    short_paths = _shorten_paths([path for path in model_files if not is_public_name(path)])
    name_collisions = defaultdict(list)
    for path, model_file in model_files.items():
        repeats = [other for other in model_files if settings[other] == settings[path]]
        short_path = ", ".join(dict.fromkeys(short_paths.get(other, other) for other in repeats))
        name_collisions[short_path, "" if model_file.public_name else model_file.family].append(
            path
        )
    family_counts = Counter(short_path for short_path, _ in name_collisions)
    names = {}
    for (short_path, family), paths in name_collisions.items():
        keys = _find_distinguishing_keys([settings[path] for path in paths])
        for path in paths:
            qualifiers = [] if family in short_path and family_counts[short_path] == 1 else [family]
            qualifiers += [f"{key}={settings[path].get(key)}" for key in keys]
            names[path] = f"{short_path} ({', '.join(qualifiers)})" if qualifiers else short_path
    return names


def _read_settings(path: Path, model_file: ModelFile) -> Settings:
    """Return the model's arguments and, if readable, its run's config without `_RUN_KEYS`."""
    try:
        config = yaml.safe_load((find_run_directory(path) / CONFIG_NAME).read_bytes())
        run = {key: config[key] for key in config if key not in _RUN_KEYS} | {"file": path.name}
    except (OSError, yaml.YAMLError, TypeError, LookupError):
        run = {}
    model = {
        "family": model_file.family,
        "class": model_file.model_class,
        "name": model_file.public_name,
    }
    # Config keys come first so that names prefer the keys that the user set.
    items = [*iter_dotted_items(run), *iter_dotted_items({**model, "model": model_file.arguments})]
    texts = {key: str(value) for key, value in items if not isinstance(value, dict)}
    return {key: MOVED_TARGETS.get(text, text) for key, text in texts.items()}


def _find_distinguishing_keys(settings: Sequence[Settings]) -> list[str]:
    """Greedily select keys whose values together distinguish all distinct `settings`."""

    def count_distinct(keys: Sequence[str]) -> int:
        return len({tuple(entry.get(key) for key in keys) for entry in settings})

    selected_keys: list[str] = []
    for key in dict.fromkeys(key for entry in settings for key in entry):
        if count_distinct([*selected_keys, key]) > count_distinct(selected_keys):
            selected_keys.append(key)
    return selected_keys


def _shorten_paths(paths: Sequence[str]) -> dict[str, str]:
    """Map each path to a form without the common prefix, job index and default export name."""
    short_paths = {}
    for path in paths:
        short_path = Path(os.path.abspath(path))  # noqa: PTH100
        short_path = short_path.parent if short_path.name == EXPORT_NAME else short_path
        short_paths[path] = short_path.parent if short_path.name.isdecimal() else short_path
    common_path = os.path.commonpath(
        [short_path.parent for short_path in short_paths.values()] or [Path()]
    )
    return {
        path: str(short_path.relative_to(common_path)) for path, short_path in short_paths.items()
    }
