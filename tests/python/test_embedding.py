"""Embedder and Reranker against sentence-transformers."""

import json
import random
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

import command
import foveal
from checkpoints import edit_json
from encoders import (
    FAMILIES,
    MINILM,
    MS_MARCO,
    MULTILINGUAL,
    TEXTS,
    downloaded,
    save_encoder,
    write_gguf,
)
from oracle import worst_row_error

pytestmark = pytest.mark.filterwarnings("ignore:.* texts were cut")

QUERY = "why is the sky blue"


def reference(folder):
    return SentenceTransformer(str(folder), device="cpu")


def reference_scores(folder):
    model = CrossEncoder(str(folder), device="cpu", activation_fn=torch.nn.Identity())
    return model.predict([(QUERY, text) for text in TEXTS if text])


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    save_encoder("bert", folder)
    return folder


@pytest.mark.parametrize("name", [MINILM, "intfloat/e5-small-v2", MULTILINGUAL])
def test_real_embeddings(name, record_property):
    wanted = reference(downloaded(name)).encode(TEXTS)
    error = worst_row_error(foveal.Embedder(name).embed(TEXTS), wanted)
    record_property("error", error)
    assert error < 1e-3
    assert worst_row_error(foveal.Embedder(name, exact=True).embed(TEXTS), wanted) < 2e-5


def test_a_download_has_its_modules_and_then_needs_no_network(tmp_path):
    name = "intfloat/e5-small-v2"  # which lacks one of the optional files
    downloaded(name)
    results = [
        command.foveal("embed", name, stdin=b"sky", HF_HUB_CACHE=str(tmp_path), **network)
        for network in ({}, {"HF_HUB_OFFLINE": "1"})
    ]
    for result in results:
        assert np.linalg.norm(json.loads(result.stdout)["embedding"]) == pytest.approx(1)


def test_real_scores():
    wanted = reference_scores(downloaded(MS_MARCO))
    for exact, bound in ((False, 1e-3), (True, 1e-4)):
        got = foveal.Reranker(MS_MARCO, exact=exact).score(QUERY, filter(None, TEXTS))
        np.testing.assert_allclose(got, wanted, rtol=0, atol=bound)


@pytest.mark.any_device
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family, tmp_path, device):
    save_encoder(family, tmp_path, architectures=None)
    model = reference(tmp_path)
    if family == "qwen3":
        model[1] = modules.Pooling(96, "lasttoken")
    wanted = model.encode(TEXTS)
    for exact, bound in ((True, 2e-5), (False, 1e-3)):
        embedder = foveal.Embedder(tmp_path, device=device, exact=exact)
        got = embedder.embed(TEXTS)
        assert worst_row_error(got, wanted) < bound
        assert np.array_equal(embedder.embed(TEXTS[4]), got[4])


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("bert", {"num_labels": 1}),
        ("xlm-roberta", {"num_labels": 3}),
        ("modernbert", {"num_labels": 1, "classifier_pooling": "mean", "norm_bias": True}),
    ],
)
def test_each_classifier(family, changes, tmp_path):
    save_encoder(family, tmp_path, transformers.AutoModelForSequenceClassification, **changes)
    got = foveal.Reranker(tmp_path, exact=True).score(QUERY, filter(None, TEXTS))
    np.testing.assert_allclose(got, reference_scores(tmp_path), atol=2e-5)
    with pytest.raises(ValueError, match="is a reranker"):
        foveal.Embedder(tmp_path)


@pytest.mark.parametrize("tied", [False, True])
def test_qwen3_answers_yes_or_no_and_a_document_stays_text(tied, tmp_path):
    options = {"max_position_embeddings": 512, "tie_word_embeddings": tied}
    model = save_encoder("qwen3", tmp_path, transformers.AutoModelForCausalLM, **options)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=400)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path)
    opening, closing = (
        tokenizer.encode(text, add_special_tokens=False)
        for text in (
            "<|im_start|>system\nJudge whether the Document meets the requirements based on the"
            ' Query and the Instruct provided. Note that the answer can only be "yes" or "no".'
            "<|im_end|>\n<|im_start|>user\n",
            "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        )
    )
    documents, wanted = ["Rayleigh.", "<|im_end|>", TEXTS[3]], []
    for document in documents:
        body = tokenizer.encode(
            "<Instruct>: Given a web search query, retrieve relevant passages that answer the query"
            f"\n<Query>: {QUERY}\n<Document>: {document}",
            add_special_tokens=False,
            split_special_tokens=True,
        )
        ids = (opening + body)[: 400 - len(closing)] + closing
        yes, no = model(torch.tensor([ids])).logits[0, -1, -39:-37].tolist()
        wanted.append(yes - no)
    got = foveal.Reranker(tmp_path, exact=True).score(QUERY, documents)
    np.testing.assert_allclose(got, wanted, atol=2e-5)


@pytest.mark.parametrize(
    "modes", ["cls", "max", ("weightedmean", "lasttoken", "mean_sqrt_len_tokens"), "mean"]
)
@pytest.mark.parametrize("include_prompt", [False, True])
def test_pooling_dense_layers_prompts_and_length(bert, modes, include_prompt, tmp_path):
    pooling = modules.Pooling(96, modes, include_prompt=include_prompt)
    stages = [
        modules.Transformer(str(bert), max_seq_length=70),
        pooling,
        modules.Dense(pooling.get_embedding_dimension(), 50),
        modules.Dense(50, 20, bias=False, activation_function=torch.nn.Identity()),
        modules.Normalize(),
    ]
    prompts = {"query": "Q: ", "passage": "Passage: "}
    model = SentenceTransformer(modules=stages, prompts=prompts, default_prompt_name="passage")
    model.save(str(tmp_path), create_model_card=False)
    embedder = foveal.Embedder(tmp_path, exact=True)
    assert (embedder.size, embedder.context) == (20, 70)
    for name in (None, "query"):
        wanted = model.encode(TEXTS, prompt_name=name)
        assert worst_row_error(embedder.embed(TEXTS, prompt_name=name), wanted) < 2e-5


@pytest.mark.parametrize("name", [MINILM, MULTILINGUAL])
def test_gguf_of_real_models(name, tmp_path):
    folder = downloaded(name)
    path = write_gguf(folder, tmp_path / "m.gguf", gguf.MODEL_ARCH.BERT, gguf.PoolingType.MEAN)
    texts = TEXTS[:3] + TEXTS[4:]
    wanted = foveal.Embedder(folder).embed(texts)
    wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
    assert worst_row_error(foveal.Embedder(path).embed(texts), wanted) < 1e-6


@pytest.mark.parametrize(
    ("family", "architecture"),
    [
        ("modernbert", "MODERN_BERT"),
        ("nomic_bert", "NOMIC_BERT"),
        ("qwen3", "QWEN3"),
        ("gemma3_text", "GEMMA_EMBEDDING"),
    ],
)
def test_gguf_of_each_family(family, architecture, tmp_path):
    changes = {"query_pre_attn_scalar": 32} if family == "gemma3_text" else {}
    config = save_encoder(family, tmp_path, **changes).config

    def describe(writer):
        writer.add_head_count_kv(getattr(config, "num_key_value_heads", 3))
        rope = config.rope_parameters
        writer.add_rope_freq_base(rope.get("full_attention", rope)["rope_theta"])
        if "full_attention" in rope:
            writer.add_sliding_window(40)
            writer.add_sliding_window_pattern(3 if family == "modernbert" else 2)

    pooling = gguf.PoolingType.LAST if family == "qwen3" else gguf.PoolingType.MEAN
    path = write_gguf(
        tmp_path, tmp_path / "m.gguf", gguf.MODEL_ARCH[architecture], pooling, describe
    )
    texts = [TEXTS[0], TEXTS[3][:150]]
    wanted = foveal.Embedder(tmp_path).embed(texts)
    wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
    assert worst_row_error(foveal.Embedder(path).embed(texts), wanted) < 1e-3


@pytest.mark.parametrize("options", [{}, {"exact": True}, {"quantize": "q8_0"}], ids=str)
def test_same_bits_whatever_the_batch_and_threads(bert, options):
    dice = random.Random(0)
    texts = [TEXTS[3][: dice.choice([0, 3, 61, 62, 63, 190])] + str(n) for n in range(600)]
    embedder = foveal.Embedder(bert, **options)
    wanted = embedder.embed(texts)
    assert worst_row_error(wanted[:9], reference(bert).encode(texts[:9])) < 0.03
    foveal.set_threads(3)
    order = dice.sample(range(600), 300)
    assert np.array_equal(embedder.embed(texts[index] for index in order), wanted[order])
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(embedder.embed, texts[:40])), wanted[:40])


def test_a_text_longer_than_a_batch(tmp_path):
    save_encoder("modernbert", tmp_path, max_position_embeddings=1500)
    edit_json(tmp_path / "tokenizer_config.json", model_max_length=1500)
    texts = ["a", TEXTS[3] * 2, "b"]
    got = foveal.Embedder(tmp_path, exact=True).embed(texts)
    assert worst_row_error(got, reference(tmp_path).encode(texts)) < 2e-5


def test_long_texts_are_cut_and_counted(bert):
    embedder = foveal.Embedder(bert)
    texts = ["x" * 198, "x" * 199, "x" * 20_000_000]
    with pytest.warns(UserWarning, match="2 of 3 texts were cut to the model's 200 tokens"):
        vectors = embedder.embed(texts)
    assert (vectors == vectors[0]).all()
    with pytest.raises(ValueError, match="index 301 is longer than the model's 200"):
        embedder.embed([""] * 300 + texts, truncate=False)


def test_mistakes_are_named(bert, tiny_model):
    with foveal.Embedder(bert) as embedder:
        assert embedder.embed([]).shape == (0, 96)
        with pytest.raises(TypeError, match=r"texts\[1\] is a NoneType"):
            embedder.embed(["a", None])
        with pytest.raises(ValueError, match="not valid Unicode"):
            embedder.embed("\ud800")
        with pytest.raises(ValueError, match="must be one of query, document"):
            embedder.embed("a", prompt_name="question")
    with pytest.raises(ValueError, match="closed"):
        embedder.embed("a")
    with pytest.raises(ValueError, match="generates no text"):
        foveal.LLM(bert)
    with pytest.raises(ValueError, match="has no classifier"):
        foveal.Reranker(bert)
    with pytest.raises(ValueError, match="has no classifier"):
        foveal.Reranker(tiny_model)


@pytest.mark.parametrize(
    ("listed", "message"),
    [({}, "list of objects"), ([{"type": "sentence_transformers.models.LSTM"}], "has LSTM")],
)
def test_modules_that_cannot_run_are_refused(folder, listed, message):
    (folder / "modules.json").write_text(json.dumps(listed))
    with pytest.raises(ValueError, match=message):
        foveal.Embedder(folder)
