import shutil

import pytest


@pytest.fixture(scope="session", autouse=True)
def _needs_mpirun():
    if not shutil.which("mpirun"):
        pytest.skip("needs mpirun")
