import os

import hypothesis
import pytest

from psserver.collector import uncollected
from tests.daemons import Daemons

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
hypothesis.settings.load_profile("seeded")

for name in ("PSSERVER_TOKEN", "TF_CONFIG", "TF_CLUSTER_DEF", "SLURM_JOB_ID"):
    os.environ.pop(name, None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # hundreds of daemons would each compile the source anew
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """Hides the frameworks that test modules import from the collector, whose scans would slow every test."""
    with uncollected():
        return (yield)


@pytest.fixture(scope="session", autouse=True)
def state_folder(tmp_path_factory):
    """Keeps the logs of remote folders out of the user's home."""
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def daemons(tmp_path):
    with Daemons(tmp_path) as started:
        yield started


@pytest.fixture
def ps(daemons):
    """A plain store whose SGD subtracts each gradient as it is."""
    return daemons.plain_store()
