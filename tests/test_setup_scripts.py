"""scripts/setup selects the interpreter of .python-version, whatever the default Python is."""

import shutil
import subprocess
import sys
import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from support import ROOT

VERSION = "{}.{}".format(*sys.version_info)
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def checkout(tmp_path):
    """A copy of the scripts, whose PATH has a `python3` of another version and a failing uv."""
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    for name in ("pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    (tmp_path / ".python-version").write_text(f"{VERSION}\n")
    write_script(tmp_path / "bin/python3", "exit 1")
    write_script(tmp_path / "bin/uv", "exit 1")
    for program in ("bash", "cat", "dirname", "rm", "tr"):
        (tmp_path / "bin" / program).symlink_to(shutil.which(program))
    return tmp_path


def run_script(checkout, name, **variables):
    environment = {"PATH": str(checkout / "bin"), "HOME": str(checkout), **variables}
    command = [checkout / "scripts" / name]
    return subprocess.run(command, env=environment, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    "location", [f"bin/python{VERSION}", f".pyenv/versions/{VERSION}.1/bin/python"]
)
def test_an_installed_interpreter_is_found(checkout, location):
    write_script(checkout / location, f'exec {sys.executable} "$@"')
    assert run_script(checkout, "find-python").stdout == f"{sys._base_executable}\n"


def test_uv_downloads_a_missing_interpreter(checkout):
    write_script(
        checkout / "bin/uv",
        f'case $2 in install) : > "$HOME/downloaded";; '
        f'find) [ -f "$HOME/downloaded" ] && echo {sys.executable};; esac',
    )
    assert run_script(checkout, "find-python").stdout == f"{sys._base_executable}\n"


@pytest.mark.parametrize(
    ("variables", "message"),
    [({}, f"install python{VERSION}"), ({"PYTHON": "python3"}, "PYTHON=python3 is not Python")],
)
def test_a_missing_interpreter_is_one_line_and_keeps_the_environment(checkout, variables, message):
    write_script(checkout / ".venv/bin/python", "echo 3.11")
    result = run_script(checkout, "setup", **variables)
    assert (result.returncode, result.stderr.count("\n")) == (1, 1)
    assert message in result.stderr
    assert (checkout / ".venv/bin/python").exists()


def test_an_environment_of_another_version_is_replaced(checkout):
    write_script(checkout / ".venv/bin/python", "echo 3.11")
    write_script(checkout / ".venv/bin/stale", "")
    write_script(checkout / "bin/uv", 'echo "$@" > "$HOME/uv-arguments"')
    result = run_script(checkout, "setup", PYTHON=sys.executable, UV_TORCH_BACKEND="cpu")
    assert (result.returncode, result.stderr) == (0, "")
    assert f"version = {VERSION}." in (checkout / ".venv/pyvenv.cfg").read_text()
    assert not (checkout / ".venv/bin/stale").exists()
    assert "--editable .[peers]" in (checkout / "uv-arguments").read_text()


def test_a_link_to_the_checkout_keeps_the_environment(checkout):
    write_script(checkout / ".venv/bin/python", f"echo {VERSION}")
    (checkout / "link").symlink_to(".")
    for directory in (checkout, checkout / "link"):
        assert run_script(directory, "setup").returncode == 0


@pytest.mark.parametrize("name", ["find-python", "find-uv"])
def test_cdpath_does_not_change_the_result(checkout, name):
    (checkout / "bin/uv").unlink()
    write_script(checkout / ".tools/bin/uv", "exit 1")
    environment = {"PATH": str(checkout / "bin"), "PYTHON": sys.executable, "CDPATH": "."}
    output = subprocess.check_output([f"scripts/{name}"], cwd=checkout, env=environment, text=True)
    assert output in (f"{sys._base_executable}\n", f"{checkout}/.tools/bin/uv\n")


def test_the_declared_versions_agree():
    python_version = (ROOT / ".python-version").read_text().strip()
    assert python_version in SpecifierSet(PROJECT["requires-python"])
    lines = [line.partition("#")[0] for line in (ROOT / "constraints.txt").read_text().splitlines()]
    pins = dict(line.strip().split("==") for line in lines if line)
    extras = [text for group in PROJECT["optional-dependencies"].values() for text in group]
    for requirement in map(Requirement, PROJECT["dependencies"] + extras):
        assert requirement.name == "bitfold" or pins[requirement.name] in requirement.specifier
