import pytest

from serving import serve


@pytest.fixture(scope="package")
def server(tiny_model):
    with serve(tiny_model) as running:
        yield running
