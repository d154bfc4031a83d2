"""Small random models, written by transformers."""

import json
from pydoc_data.topics import topics

import tokenizers
import torch
import transformers

SIZES = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{% if message.role == 'villain' %}{{ raise_exception('no villains') }}{% endif %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if enable_thinking is false %}quickly {% endif %}assistant:"
)


def random_model(family="llama", spread=0.15, **changes):
    """Every parameter is random, also those that transformers starts at 0 or 1."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | changes)
    model = transformers.AutoModelForCausalLM.from_config(
        config, attn_implementation="eager"
    ).eval()
    return randomize(model, family, spread)


def randomize(model, family, spread=0.15):
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(0, 1 if "sinks" in name else spread)
            is_shifted = (
                family.startswith(("gemma2", "gemma3", "qwen3_5", "qwen3_next", "qwen4"))
                and "attn.norm" not in name
            )
            if ("norm" in name and not is_shifted) or name.endswith("scale"):
                parameter += 1
            if "A_log" in name:  # from heads that forget at once to those that hardly do
                parameter += torch.linspace(-6, 2, len(parameter))
            if family.startswith("gemma4") and name.endswith(("q_norm.weight", "k_norm.weight")):
                parameter *= 0.5  # its scores have no scale
        for name, buffer in model.named_buffers():
            if "correction_bias" in name:
                buffer.uniform_(0, 0.3)
            if "tid2eid" in name:
                buffer.copy_(
                    torch.rand(len(buffer), model.config.n_routed_experts).argsort()[
                        :, : buffer.shape[1]
                    ]
                )
            if "layer_scalar" in name:
                buffer.uniform_(0.5, 1.2)
    return model


def add_tokenizer(folder):
    """One token for each byte, so that characters span tokens; <s> is 256 and </s> is 257."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 256)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": {"content": "</s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def random_tokens(count, seed=0):
    return torch.randint(256, [count], generator=torch.Generator().manual_seed(seed)).tolist()


@torch.no_grad()
def logits_of(model, token_ids):
    return model(torch.tensor([token_ids])).logits[0]


def real_text(llm, count):
    tokens = llm._model.tokenizer.encode(topics["execmodel"])[:count]
    assert len(tokens) == count
    return tokens


def mean_divergence(wanted, got):
    wanted, got = (torch.as_tensor(logits).log_softmax(-1) for logits in (wanted, got))
    return float((wanted.exp() * (wanted - got)).sum(-1).mean())
