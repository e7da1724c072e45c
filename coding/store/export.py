"""Writing a model file without ever losing another."""

from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import OutputError
from bitfold.file_io.derived_files import compute_access_limit, write_restricted
from bitfold.file_io.paths import PathLike, expand_user_path


def export_model(
    model_file: ModelFile,
    path: PathLike,
    *,
    strip: bool = False,
    force: bool = False,
    source: PathLike | None = None,
) -> None:
    """Write `file` to `path`, once it is known to load.

    Args:
        file: The model.
        path: The output. If it exists, the new file is no more accessible than the old one.
        strip: Whether to leave out the float weights.
        force: Whether to replace a file with other content.
        source: The file that the model was read from. The output is as private as it, and as the
            directories that are above it and not above `path`.

    Raises:
        OutputError: `path` is `source`, has other content and `force` is not set, or cannot be
            written.
        ModelError: The model does not load.
    """
    path, model_file = expand_user_path(path), model_file.strip_weights() if strip else model_file
    if path.is_symlink() and path.is_file():  # A link such as /dev/stdout is never replaced.
        path = path.resolve()
    sources = [] if source is None else [expand_user_path(source)]
    if path.is_file() and any(map(path.samefile, sources)):
        raise OutputError(f"{path} is the input itself: choose another name with -o")
    if not force and path.is_file() and path.read_bytes() != model_file.to_bytes():
        raise OutputError(
            f"{path} exists, and files written with it would be lost; "
            "choose another name, or pass --force (force=True)"
        )
    model_file.create_engine("cpu")
    limit = compute_access_limit([*sources, path] if path.is_file() else sources, path.parent)
    with write_restricted(path, limit) as sink:
        sink.write(model_file.to_bytes())
