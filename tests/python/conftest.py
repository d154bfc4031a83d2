import functools
import itertools
import random
import shutil

import pytest
import torch
from hypothesis import settings

import checkpoints
import foveal
from foveal._cli.options import DEFAULT_MODEL
from foveal._hub import find_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--device", default="auto", help="where models run")
    parser.addoption("--sample", type=int, choices=[0, 1], help="run this half of a sample")


def sample_of(items):
    """Every test, but of one for any device only a third of the cases, or four."""
    sample = []
    for _, group in itertools.groupby(items, lambda item: item.function):
        cases = list(group)
        if cases[0].get_closest_marker("any_device") and len(cases) > 4:
            cases = random.Random(0).sample(cases, max(4, len(cases) // 3))
        sample += cases
    return sample


@pytest.hookimpl(trylast=True)  # after -m has chosen
def pytest_collection_modifyitems(config, items):
    if (half := config.getoption("sample")) is not None:
        chosen = sample_of(items)[half::2]
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = chosen


@pytest.fixture(scope="session", autouse=True)
def device(request):
    name = request.config.getoption("device")
    foveal.LLM.__init__.__kwdefaults__["device"] = name
    return name


@pytest.fixture(autouse=True)
def _needs_an_adapter(request, device):
    for name in ("cuda", "webgpu"):
        if device == name or request.node.get_closest_marker(name):
            try:
                foveal.synchronize(name)
            except RuntimeError as error:
                if device == "webgpu" and "this build" in str(error):
                    raise  # every wheel has it
                pytest.skip(str(error))


@pytest.fixture(autouse=True)
def _fresh_state():
    torch.manual_seed(0)
    yield
    foveal.set_threads(None)


@pytest.fixture(scope="session")
def default_model():
    try:
        return find_model(DEFAULT_MODEL)
    except OSError as error:
        pytest.skip(f"needs real weights: {error}")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    checkpoints.random_model().save_pretrained(folder)
    checkpoints.add_tokenizer(folder)
    return folder


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """Gives a model with a vision tower, by its name."""
    from vision import Seeing

    return functools.cache(lambda name: Seeing(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def smolvlm():
    try:
        return find_model("HuggingFaceTB/SmolVLM-256M-Instruct")
    except OSError as error:
        pytest.skip(f"needs real weights: {error}")


@pytest.fixture
def folder(tiny_model, tmp_path):
    """A copy of the tiny model, to change."""
    return shutil.copytree(tiny_model, tmp_path / "model")


@pytest.fixture(scope="session")
def llm(tiny_model):
    return foveal.LLM(tiny_model)
