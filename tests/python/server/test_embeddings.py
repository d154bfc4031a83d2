import numpy as np
import openai
import pytest
from langchain_openai import OpenAIEmbeddings

import foveal
from encoders import MINILM, MS_MARCO, downloaded
from serving import serve

TEXTS = ["Why is the sky blue?", "", "Air scatters blue light more than red, so the sky is blue."]
LONG = "word " * 600


@pytest.fixture(scope="module")
def server(tiny_model):
    for name in (MINILM, MS_MARCO):
        downloaded(name)
    with serve(MINILM, MS_MARCO, tiny_model) as running:
        yield running


@pytest.fixture(scope="module")
def wanted(server):
    return foveal.Embedder(MINILM).embed(TEXTS)


def vectors(server, given, **options):
    reply = server.openai.embeddings.create(model="any", input=given, **options)
    return np.float32([each.embedding for each in reply.data])


def test_openai_in_floats_base64_and_tokens(server, wanted):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="any")  # which asks for base64
    reply = client.embeddings.create(model=MINILM, input=TEXTS)
    assert np.array_equal([each.embedding for each in reply.data], wanted)
    assert reply.usage.prompt_tokens == 8 + 2 + 18
    floats = {"encoding_format": "float"}
    assert np.array_equal(vectors(server, TEXTS[0], **floats), wanted[:1])
    assert np.array_equal(vectors(server, [101, 102], **floats), wanted[1:2])
    assert np.array_equal(vectors(server, [[101, 102]] * 2, **floats), wanted[[1, 1]])
    short = wanted[:, :64] / np.linalg.norm(wanted[:, :64], axis=1, keepdims=True)
    np.testing.assert_allclose(vectors(server, TEXTS, dimensions=64, **floats), short, atol=1e-6)


def test_langchain_and_ollama(server, wanted):
    client = OpenAIEmbeddings(
        base_url=f"{server.url}/v1", api_key="any", check_embedding_ctx_length=False
    )
    assert np.array_equal(client.embed_documents(TEXTS), wanted)
    assert np.array_equal(client.embed_query(TEXTS[0]), wanted[0])
    got = server.ollama.embed(MINILM, [*TEXTS, LONG]).embeddings
    np.testing.assert_allclose(got[:3], wanted, atol=1e-6)
    assert server.ollama.show(MINILM).capabilities == ["embedding"]


def test_rerank(server):
    documents = ["Paris is in France.", {"text": TEXTS[2]}, "The sky."]
    reply = server.json("/v1/rerank", {"query": TEXTS[0], "documents": documents, "top_n": 2})
    logits = foveal.Reranker(MS_MARCO).score(TEXTS[0], [TEXTS[2], "The sky."])
    assert [(each["index"], each["document"]["text"]) for each in reply["results"]] == [
        (1, TEXTS[2]),
        (2, "The sky."),
    ]
    scores = [each["relevance_score"] for each in reply["results"]]
    np.testing.assert_allclose(scores, 1 / (1 + np.exp(-logits)), rtol=1e-5)
    assert server.json("/v1/rerank", {"query": "", "documents": []})["results"] == []


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/embeddings", {"input": ["a", LONG]}),
        ("/v1/embeddings", {"input": [[1], [1] * 257]}),
        ("/v1/rerank", {"query": "a", "documents": ["a", LONG]}),
    ],
)
def test_a_long_text_is_cut_only_if_asked(server, path, body):
    response = server.call(path, body)
    assert response.status == 400
    assert "index 1 is longer" in response.text
    assert server.json(path, body | {"truncate": True})["usage"]["prompt_tokens"] > 256


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"input": []}, "empty"),
        ({"input": ["a", 1]}, "input"),
        ({"input": [""] * 4097}, "limit is 4096"),
        ({"input": [[99999]]}, "check_embedding_ctx_length"),
        ({"input": "a", "dimensions": 385}, "model's 384"),
        ({"input": "a", "prompt_name": "question"}, "prompt_name"),
    ],
)
def test_refusals(server, body, words):
    response = server.call("/v1/embeddings", body)
    assert response.status == 400
    assert words in response.text


def test_beside_a_language_model_and_without_one(server):
    tasks = [each["task"] for each in server.json("/v1/models")["data"]]
    assert tasks == ["completion", "embedding", "rerank"]
    assert server.json("/v1/completions", {"prompt": "a", "max_tokens": 2})["choices"]
    with serve(MINILM) as alone:
        assert "no language model" in alone.call("/v1/completions", {"prompt": "a"}).text
        assert "no reranker" in alone.call("/rerank", {"query": "a", "documents": ["a"]}).text
        assert alone.json("/health") == {"status": "ok"}
