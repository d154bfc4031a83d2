"""Files whose settings are wrong, incomplete or at odds with their tensors."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

import foveal
from checkpoints import edit_json, logits_of, random_model, random_tokens
from command import foveal as command
from families import family_model
from gguf_files import write_gguf
from oracle import worst_row_error

TOKENS = random_tokens(200)


def assert_as_transformers(folder, tokens=TOKENS, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    got = foveal.LLM(folder, **options).logits(tokens)
    assert worst_row_error(got, logits_of(model, tokens)) < 2e-4


def edit_tensors(folder, edit):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    edit(tensors)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def test_a_yarn_block_lengthens_the_context(tmp_path):
    random_model("qwen2", max_position_embeddings=64).save_pretrained(tmp_path)
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
    edit_json(tmp_path / "config.json", rope_parameters=None, rope_theta=1e6, rope_scaling=yarn)
    assert foveal.LLM(tmp_path).context == 256
    assert_as_transformers(tmp_path)


def test_dynamic_ntk_within_the_context(folder):
    dynamic = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    edit_json(folder / "config.json", rope_parameters=dynamic)
    assert_as_transformers(folder)


@pytest.mark.parametrize(("context", "length"), [(100, 100), (101, 101), (None, 200)])
def test_longrope_takes_its_factors_by_the_context(context, length, tmp_path):
    factors = {
        "short_factor": [1.0, 1.1, 1.2, 1.5, 2.0, 3.0],
        "long_factor": [1.0, 2.0, 5.0, 9.0, 20.0, 40.0],
    }
    model = family_model(
        "phi3",
        original_max_position_embeddings=100,
        rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.75}
        | factors,
    )
    model.save_pretrained(tmp_path)
    # As Phi-3's first checkpoints say it.
    edit_json(
        tmp_path / "config.json",
        rope_parameters=None,
        partial_rotary_factor=0.75,
        rope_scaling={"type": "su"} | factors,
    )
    converted = write_gguf(model, tmp_path / "model.gguf")
    wanted = logits_of(model, TOKENS[:length])
    for path in (tmp_path, converted):
        got = foveal.LLM(path, context=context).logits(TOKENS[:length])
        assert worst_row_error(got, wanted) < 2e-4


def test_unused_tensors_are_named(folder):
    edit_json(folder / "config.json", num_hidden_layers=1)
    with pytest.warns(UserWarning, match=r"model.layers.1.input_layernorm.weight, .* and 4 more"):
        assert_as_transformers(folder)
    assert "warning: " in command("info", folder).stderr


def test_needless_tensors_are_passed_over_in_silence(folder):
    names = [
        "model.layers.2.eh_proj.weight",
        "mtp.fc.weight",
        "model.layers.0.self_attn.rotary_emb.inv_freq",
    ]
    edit_tensors(folder, lambda tensors: tensors.update({name: torch.ones(3) for name in names}))
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    assert foveal.LLM(folder)._model.info.warning == ""


@pytest.mark.parametrize("head", ["its own", "the embedding's", "alone"])
def test_tied_embeddings_with_a_head_in_the_file(head, folder):
    def edit(tensors):
        if head == "the embedding's":
            tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
        if head == "alone":
            del tensors["model.embed_tokens.weight"]

    untied = foveal.LLM(folder)._model.info.parameters
    edit_tensors(folder, edit)
    edit_json(folder / "config.json", tie_word_embeddings=True)
    assert_as_transformers(folder)
    assert foveal.LLM(folder)._model.info.parameters == untied - 301 * 72 * (head != "its own")


def test_suppressed_tokens_are_passed_over(folder, llm):
    ranked = np.argsort(-llm.logits(TOKENS)[-1]).tolist()
    suppressed = [*ranked[:2], 10**6]
    (folder / "generation_config.json").write_text(json.dumps({"suppress_tokens": suppressed}))
    converted = write_gguf(
        random_model(),
        folder / "model.gguf",
        extra=lambda out: out.add_array("tokenizer.ggml.suppress_tokens", suppressed),
    )
    for path in (folder, converted):
        assert foveal.LLM(path).generate(TOKENS, max_tokens=1).token_ids == [ranked[2]]


def test_the_templates_end_of_turn_ends_a_chat_whatever_the_configs_name(folder):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }} </s>{% endfor %}assistant:"
    edit_json(folder / "tokenizer_config.json", eos_token="<s>", chat_template=template)
    assert foveal.LLM(folder)._model.dialect.end_tokens == [257]
    thinking = template.replace("{{ m.content }}", "{{ m.thinking }}</s>{{ m.content }}")
    edit_json(folder / "tokenizer_config.json", chat_template=thinking)
    assert foveal.LLM(folder)._model.dialect.end_tokens == []


@pytest.mark.parametrize("name", ["llama2", "qwen2", "qwen3_5"])
def test_gguf_with_fused_queries_keys_and_values(name, tmp_path):
    model = family_model(name)
    llm = foveal.LLM(write_gguf(model, tmp_path / "model.gguf", fused=True))
    assert worst_row_error(llm.logits(TOKENS), logits_of(model, TOKENS)) < 2e-4


def test_granite_4_with_the_keys_that_it_is_published_with(tmp_path):
    model = family_model("granite_hybrid")
    model.save_pretrained(tmp_path)
    edit_json(
        tmp_path / "config.json",
        layer_types=["mamba", "attention", "mamba"],
        position_embedding_type="nope",
        time_step_limit=[0.0, float("inf")],
        _name_or_path='a "to \\"Infinity',
    )
    assert worst_row_error(foveal.LLM(tmp_path).logits(TOKENS), logits_of(model, TOKENS)) < 2e-4
    edit_json(tmp_path / "config.json", time_step_limit=[0.0, 100.0])
    with pytest.raises(ValueError, match="time_step_limit"):
        foveal.LLM(tmp_path)
