"""Through Ollama's own client."""

import json

import ollama
import pytest

ASK = [{"role": "user", "content": "Héllo"}]
OPTIONS = {"num_predict": 20, "temperature": 1, "seed": 3, "num_ctx": 8192, "repeat_penalty": 1.2}
SAME = {"max_tokens": 20, "temperature": 1, "seed": 3, "repetition_penalty": 1.2}


def test_chat_whole_and_streamed(server, llm):
    wanted = llm.generate(ASK, logprobs=2, **SAME)
    whole = server.ollama.chat("any", ASK, options=OPTIONS, logprobs=True, top_logprobs=2)
    assert (whole.message.content, whole.done_reason) == (wanted.text, "length")
    assert (whole.prompt_eval_count, whole.eval_count) == (wanted.prompt_tokens, 20)
    assert 0 < whole.eval_duration < whole.total_duration
    assert [each.logprob for each in whole.logprobs] == [each.logprob for each in wanted.logprobs]
    lines = list(server.ollama.chat("any", ASK, options=OPTIONS, stream=True))
    assert "".join(line.message.content for line in lines) == wanted.text
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]


def test_generate_with_and_without_the_template(server, llm):
    chat = [{"role": "system", "content": "Be brief."}, *ASK]
    reply = server.ollama.generate("any", "Héllo", system="Be brief.", options=OPTIONS)
    assert reply.response == llm.generate(chat, **SAME).text
    lines = server.ollama.generate("any", "Héllo", raw=True, options=OPTIONS, stream=True)
    assert "".join(line.response for line in lines) == llm.generate("Héllo", **SAME).text
    assert server.ollama.generate("any").done_reason == "load"


def test_it_streams_unless_told_not_to(server):
    response = server.call("/api/generate", {"prompt": "Hi", "options": {"num_predict": 9}})
    assert response.headers["content-type"] == "application/x-ndjson"
    assert json.loads(response.text.splitlines()[-1])["eval_count"] == 9


def test_format(server):
    schema = {"type": "object", "properties": {"a": {"enum": [7]}}, "required": ["a"]}
    schema["additionalProperties"] = False
    assert json.loads(server.ollama.chat("any", ASK, format=schema).message.content) == {"a": 7}


def test_models_are_described(server, tiny_model):
    (model,) = server.ollama.list().models
    assert (model.model, model.details.family) == (str(tiny_model), "llama")
    shown = server.ollama.show(model.model)
    assert shown.modelinfo["llama.context_length"] == 1024
    assert shown.capabilities == ["completion", "tools"]
    assert len(server.json("/api/version")["version"].split(".")) == 3


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"options": {"mirostat": 2}}, "mirostat"),
        ({"images": [b"picture"]}, "only text"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [1, 2]}, "context"),
        ({"suffix": "end"}, "fill-in-the-middle"),
    ],
)
def test_refusal_is_a_string(server, fields, words):
    with pytest.raises(ollama.ResponseError, match=words) as caught:
        server.ollama.generate("any", "Hi", **fields)
    assert (caught.value.status_code, type(caught.value.error)) == (400, str)
