"""A directory as one stack, with modes, times and a symbolic link."""

import os
import tempfile
from pathlib import Path

from golden import inputs
from golden.case_types import get_model_path

from bitfold import cli

_FIRST_MTIME_NS = 1_600_000_000_123_456_789


def write_directory(root):
    inputs.write_image_directory(root)
    (root / "inner" / "link").symlink_to("../about.txt")
    for path in root.rglob("*.png"):  # Their compressed bytes depend on the build of zlib.
        path.unlink()
    for index, path in enumerate(sorted([root, *root.rglob("*")])):
        if not path.is_symlink():
            path.chmod(0o750 if path.is_dir() else (0o644, 0o600, 0o755)[index % 3])
        mtime_ns = _FIRST_MTIME_NS + (-7) ** index
        os.utime(path, ns=(mtime_ns, mtime_ns), follow_symlinks=False)


def describe_directory(root):
    return {
        path.relative_to(root): (
            path.lstat().st_mode,
            path.lstat().st_mtime_ns,
            path.readlink() if path.is_symlink() else path.is_file() and path.read_bytes(),
        )
        for path in (root, *root.rglob("*"))
    }


class DirectoryCase:
    large = False

    def write(self, model):
        with tempfile.TemporaryDirectory() as directory:
            write_directory(source := Path(directory, "source"))
            assert cli.main(["compress", "-q", "-m", str(get_model_path(model)), str(source)]) == 0
            return source.with_suffix(".bf").read_bytes()

    def read(self, codec, path):
        with tempfile.TemporaryDirectory() as directory:
            write_directory(expected := Path(directory, "expected"))
            restored, model = Path(directory, "restored"), get_model_path(path.parent.name)
            assert cli.main(["decompress", "-m", str(model), str(path), "-o", str(restored)]) == 0
            return describe_directory(restored) == describe_directory(expected)


CASES = {"vae": {"directory.bf": DirectoryCase()}}
DECODE_ONLY = {"vae/folder.bf": "A directory is written in the form `directory`."}
