import pytest
import torch
import transformers

import foveal.compat.transformers  # noqa: F401
from checkpoints import random_model
from oracle import relative_error


def assert_same_as_eager(folder, inputs, **options):
    results = []
    for name in ("eager", "foveal"):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, attn_implementation=name, dtype=torch.float32
        )
        assert model.config._attn_implementation == name
        results.append(
            model.generate(
                **inputs,
                do_sample=False,
                max_new_tokens=20,
                output_logits=True,
                return_dict_in_generate=True,
                **options,
            )
        )
    wanted, got = results
    assert torch.equal(got.sequences, wanted.sequences)
    assert relative_error(torch.stack(got.logits), torch.stack(wanted.logits)) < 2e-4


def test_default_model_with_a_left_padded_batch(default_model):
    tokenizer = transformers.AutoTokenizer.from_pretrained(default_model, padding_side="left")
    prompts = ["Gravity is", "The three primary colors, as every painter knows, are"]
    assert_same_as_eager(default_model, tokenizer(prompts, padding=True, return_tensors="pt"))


@pytest.mark.parametrize("padding", [0, 5])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("gemma2", {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 9}),
        ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2}),
    ],
)
def test_caps_sinks_and_windows(family, changes, cache, padding, tmp_path):
    random_model(family, head_dim=16, sliding_window=16, **changes).save_pretrained(tmp_path)
    inputs = {"input_ids": torch.randint(300, (2, 12)), "attention_mask": torch.ones(2, 12).long()}
    inputs["attention_mask"][0, :padding] = 0
    assert_same_as_eager(tmp_path, inputs, cache_implementation=cache, pad_token_id=0)
