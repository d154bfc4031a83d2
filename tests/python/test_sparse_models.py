"""What the families with sparse attention need beyond the tests of every family."""

import re

import numpy as np
import pytest
import safetensors.torch
import torch

import foveal
from checkpoints import edit_json, logits_of, random_tokens
from families import family_model
from oracle import relative_error, worst_row_error
from stepping import decoded_logits

TOKENS = random_tokens(300)
SPARSE = {
    "deepseek_v32": "index_topk",
    "glm_moe_dsa": "index_topk",
    "deepseek_v4": "index_topk",
    "qwen4_exp": "indexer_budget",
}
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


@pytest.mark.parametrize("name", SPARSE)
def test_the_choice_of_keys_matters_and_long_lists_match_too(name, tmp_path):
    tokens = random_tokens(700)
    model = family_model(name, **{SPARSE[name]: 600})
    model.save_pretrained(tmp_path)
    wanted = logits_of(model, tokens)
    assert worst_row_error(foveal.LLM(tmp_path).logits(tokens), wanted) < 2e-4
    edit_json(tmp_path / "config.json", **{SPARSE[name]: 12})
    assert worst_row_error(foveal.LLM(tmp_path).logits(tokens), wanted) > 0.05


@pytest.mark.parametrize("kv_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("name", SPARSE)
def test_the_same_bits_in_any_steps_on_any_threads_and_from_the_prefix_cache(
    name, kv_dtype, tmp_path
):
    family_model(name).save_pretrained(tmp_path)
    llm = foveal.LLM(tmp_path, kv_dtype=kv_dtype)
    whole = llm.logits(TOKENS)
    foveal.set_threads(5)
    fresh = foveal.LLM(tmp_path, kv_dtype=kv_dtype)
    assert np.array_equal(decoded_logits(fresh, TOKENS, 101), whole)

    options = {"max_tokens": 8, "temperature": 0, "logprobs": 1}
    llm.generate(TOKENS[:200], **options)
    prompt = TOKENS[:195] + TOKENS[:70]
    got, wanted = (
        llm.generate(prompt, **options),
        foveal.LLM(tmp_path, kv_dtype=kv_dtype).generate(prompt, **options),
    )
    assert got.cached_tokens == 192
    assert got.logprobs == wanted.logprobs


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"ring": 100}, "ring does not work with sparse"),
        ({"kv_dtype": "int4"}, "for sparse attention"),
    ],
)
def test_what_sparse_attention_lacks_is_refused(options, words, tmp_path):
    family_model("deepseek_v32").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=words):
        foveal.LLM(tmp_path, **options)


def test_n_grams_begin_anew_after_an_end_token(tmp_path):
    model = family_model("qwen4_exp", ple_layer_ids=[1, 3], ngram_size=4, ple_embed_dim=48)
    model.save_pretrained(tmp_path)
    tokens = [44 if token % 4 == 0 else token for token in TOKENS[:90]]
    assert worst_row_error(foveal.LLM(tmp_path).logits(tokens), logits_of(model, tokens)) < 2e-4


def in_deepseeks_own_form(model, folder, four_bits):
    """Its names, float8 and MXFP4. Gives the same weights in float32 too."""
    model.save_pretrained(folder / "twin")
    twin = safetensors.torch.load_file(folder / "twin" / "model.safetensors")
    own = {}
    for name, tensor in twin.items():
        theirs = (
            name.removeprefix("model.")
            .replace("embed_tokens", "embed")
            .replace("hc_head.hc", "hc_head")
        )
        theirs = theirs.replace("attn.norm", "attn.kv_norm")
        own[theirs] = tensor
        if not re.search(r"(\.w[123]|wq_.|attn\.wkv|wo_.)\.weight", name):
            continue
        rows, columns = tensor.shape
        if four_bits and ".experts." in name:
            codes = torch.randint(16, tensor.shape)
            exponents = torch.randint(-5, -3, [rows, columns // 32])
            own[theirs] = (codes[:, ::2] + 16 * codes[:, 1::2]).to(torch.int8)
            twin[name] = E2M1[codes] * 2.0 ** exponents.repeat_interleave(32, 1)
        else:
            exponents = torch.randint(-8, -3, [-(-rows // 128), -(-columns // 128)])
            scales = (2.0**exponents).kron(torch.ones(128, 128))[:rows, :columns]
            own[theirs] = (tensor / scales).to(torch.float8_e4m3fn)
            twin[name] = own[theirs].float() * scales
        own[theirs.replace(".weight", ".scale")] = (2.0**exponents).to(torch.float8_e8m0fnu)
    safetensors.torch.save_file(twin, folder / "twin" / "model.safetensors")
    safetensors.torch.save_file(own, folder / "model.safetensors")
    (folder / "config.json").write_text((folder / "twin" / "config.json").read_text())
    edit_json(
        folder / "config.json",
        **dict.fromkeys(
            ["layer_types", "mlp_layer_types", "rope_parameters", "partial_rotary_factor"]
        ),
        compress_ratios=[0, 4, 128, 0],
        num_hash_layers=1,
        rope_scaling={"type": "yarn", "factor": 8, "original_max_position_embeddings": 128},
        quantization_config={
            "quant_method": "fp8",
            "scale_fmt": "ue8m0",
            "weight_block_size": [128, 128],
        },
    )
    return folder, folder / "twin"


@pytest.mark.parametrize(("four_bits", "bound"), [(False, 1e-4), (True, 0.03)])
def test_deepseek_v4_as_it_is_published(four_bits, bound, tmp_path):
    own, twin = in_deepseeks_own_form(family_model("deepseek_v4", spread=0.1), tmp_path, four_bits)
    got, wanted = (foveal.LLM(each, kv_dtype="float32").logits(TOKENS) for each in (own, twin))
    assert np.median([relative_error(*rows) for rows in zip(got, wanted, strict=True)]) < bound
