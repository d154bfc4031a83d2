"""Several models behind one server."""

import asyncio
import contextlib
import shutil
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import openai
import pytest

from command import assert_refused, foveal
from foveal._server.catalog import Catalog
from scripted import write_scripted
from serving import serve, until

ASK = [{"role": "user", "content": "Who?"}]
NAMES = ["one", "two", "three"]


@pytest.fixture
def models(tmp_path):
    return [write_scripted(tmp_path / name, [f"I am {name}."]) for name in NAMES]


def ask(server, name):
    return (
        server.openai.chat.completions.create(model=name, messages=ASK).choices[0].message.content
    )


def loaded(server):
    return [model.name.rpartition("/")[2] for model in server.ollama.ps().models]


def test_models_load_on_demand_and_the_least_recent_goes(models, tiny_model):
    with serve(*models, "--max-models", 2) as server:
        assert [model.id for model in server.openai.models.list()] == list(map(str, models))
        assert server.ollama.show("two").details.family == "llama"
        assert loaded(server) == ["one"]
        stored = server.openai.responses.create(model="TWO:latest", input="Who?")
        assert (stored.output_text, ask(server, str(models[0]))) == ("I am two.", "I am one.")
        assert (ask(server, "three"), loaded(server)) == ("I am three.", ["one", "three"])
        later = server.openai.responses.create(
            model="two", input="", previous_response_id=stored.id
        )
        assert later.usage.input_tokens > stored.usage.input_tokens

        for name in (str(tiny_model), "our/model"):  # neither is opened
            with pytest.raises(openai.NotFoundError, match="not one of those served"):
                ask(server, name)
        with ThreadPoolExecutor(8) as pool:
            replies = list(pool.map(ask, [server] * 60, NAMES * 20))
        assert replies == [f"I am {name}." for name in NAMES] * 20


def test_a_busy_model_finishes_before_it_goes(models, tiny_model):
    endless = {"prompt": "a", "max_tokens": -1, "ignore_eos": True, "stream": True}
    with (
        serve(tiny_model, models[0], "--max-models", 1, "--ring", 64) as server,
        ThreadPoolExecutor() as pool,
    ):
        with contextlib.closing(server.send("/v1/completions", endless)) as busy:
            stream = busy.getresponse()
            waiting = pool.submit(ask, server, "one")
            until(lambda: not loaded(server))
            assert b"error" not in stream.read(100_000)
            assert not waiting.done()
        assert waiting.result() == "I am one."


def test_a_model_that_fails_to_load_harms_no_other_and_is_tried_again(models, tmp_path):
    with serve(*models) as server:
        shutil.move(models[1], tmp_path / "away")
        with pytest.raises(openai.InternalServerError, match="could not be loaded"):
            ask(server, "two")
        assert ask(server, "one") == "I am one."
        shutil.move(tmp_path / "away", models[1])
        assert ask(server, "two") == "I am two."


def test_every_model_is_checked_at_the_start(models, tmp_path):
    assert_refused(foveal("serve", models[0], tmp_path / "absent", "--port", 0), "absent")


def test_idle_models_go_until_there_is_memory(monkeypatch):
    cards = [mock.Mock(needed_bytes=size) for size in (3, 3, 3, 6)]
    for index, card in enumerate(cards):
        card.name = str(index)
    engines = []
    worker = SimpleNamespace(add=engines.append, unload=mock.AsyncMock(side_effect=engines.remove))
    free = lambda: 10 - sum(card.needed_bytes for card in engines)  # noqa: E731
    monkeypatch.setattr("foveal._native.available_memory", free)
    load = lambda card: SimpleNamespace(engine=card)  # noqa: E731

    async def main():
        catalog = Catalog(cards, load(cards[0]), load, worker, 9)
        async with catalog.use("0"):
            for name in "123":
                async with catalog.use(name):
                    pass

    asyncio.run(main())
    assert engines == [cards[0], cards[3]]
