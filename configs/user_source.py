"""The Hydra config source behind `--config-dir`."""

import io
import re
from pathlib import Path

from hydra._internal.core_plugins.file_config_source import FileConfigSource
from hydra.plugins.config_source import ConfigResult
from omegaconf import OmegaConf

from bitfold.errors import ConfigError, wrap_read_errors

_PACKAGE_DIRECTIVE = re.compile(r"#\s*@package\s+(\S+)")


class UserConfigSource(FileConfigSource):
    """Reads `# @package` anywhere in a file's leading comments.

    Hydra's own source ignores the directive after a byte-order mark, a comment or `---`.
    """

    @staticmethod
    def scheme() -> str:
        return "bitfold-user"

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        try:
            with wrap_read_errors(path):
                stream = io.StringIO(path.read_text(encoding="utf-8-sig"))
        except UnicodeDecodeError as error:
            raise ConfigError(
                f"{path}: expected UTF-8, and found the byte {error.object[error.start]:#04x} "
                f"at offset {error.start}"
            ) from error
        stream.name = str(path)  # YAML's errors cite it.
        return ConfigResult(
            provider=self.provider,
            path=f"file://{self.path}",
            config=OmegaConf.load(stream),
            header={"package": _parse_package(stream.getvalue())},
        )


def _parse_package(text: str) -> str | None:
    for line in map(str.strip, text.splitlines()):
        if directive := _PACKAGE_DIRECTIVE.match(line):
            return directive[1]
        if line and not line.startswith(("#", "---", "%")):
            break
    return None
