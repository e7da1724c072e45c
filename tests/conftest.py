import os
import shutil

# Test processes run side by side, where idle threads that spin would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
from filelock import FileLock
from hypothesis import HealthCheck, settings
from support import TINY_EXPERIMENTS, build_train_arguments

pytest_plugins = ["hyperprior_fixtures", "shell_fixtures"]

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a GPU")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """`tiny_model("gru")` is the path of a model file, trained once for all test processes."""
    base = tmp_path_factory.getbasetemp()
    shared_directory = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def get_model_path(experiment):
        directory = shared_directory / f"tiny-{experiment}"
        with FileLock(directory.with_suffix(".lock")):
            if not (directory / "run" / "model.safetensors").exists():
                from bitfold import configs
                from bitfold.training.run import train

                shutil.rmtree(directory, ignore_errors=True)
                directory.mkdir()
                data = TINY_EXPERIMENTS[experiment].write_training_data(directory)
                train(
                    configs.compose(
                        "train", build_train_arguments(experiment, data, directory / "run")
                    )
                )
        return directory / "run" / "model.safetensors"

    return get_model_path
