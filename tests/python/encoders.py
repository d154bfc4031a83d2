"""Small random encoders, written by transformers, and the real ones that tests download."""

import base64
import json
import re
from pydoc_data.topics import topics

import gguf
import pytest
import safetensors.numpy
import tokenizers
import torch
import transformers

from checkpoints import add_tokenizer, edit_json, randomize
from foveal._hub import find_model

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

TEXTS = [
    "Why is the sky blue?",
    "",
    "  Café, NAÏVE and \ufb01ne: 天空为什么是蓝色的? Почему небо голубое? 🙂\n",
    topics["assert"],
    topics["for"][:300],
    "a",
]
SIZES = {
    "vocab_size": 301,
    "hidden_size": 96,
    "intermediate_size": 224,
    "num_hidden_layers": 4,
    "num_attention_heads": 3,
    "max_position_embeddings": 202,
    "pad_token_id": 259,
    "bos_token_id": 256,
    "eos_token_id": 257,
}
GROUPED = {"num_key_value_heads": 1, "head_dim": 32}
FAMILIES = {
    "bert": {},
    "roberta": {"type_vocab_size": 1, "max_position_embeddings": 462},
    "xlm-roberta": {"type_vocab_size": 1, "max_position_embeddings": 462},
    "modernbert": {"local_attention": 40, "cls_token_id": 256, "sep_token_id": 257},
    "nomic_bert": {},
    "qwen3": GROUPED,
    "gemma3_text": GROUPED
    | {"use_bidirectional_attention": True, "sliding_window": 40, "sliding_window_pattern": 2},
}


def downloaded(name):
    try:
        return find_model(name, with_modules=True)
    except OSError as error:
        pytest.skip(f"needs real weights: {error}")


def save_encoder(family, folder, kind=transformers.AutoModel, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = randomize(kind.from_config(config, attn_implementation="eager").eval(), family, 0.08)
    for name, parameter in model.named_parameters():
        parameter.data += name.endswith("LayerNorm.weight")
    model.save_pretrained(folder)
    add_tokenizer(folder)
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.add_special_tokens(["<unk>", "<pad>", "<|im_start|>", "<|im_end|>"])
    tokenizer.add_tokens(["yes", "no"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A </s>", "<s> $A </s> $B:1 </s>:1", [("<s>", 256), ("</s>", 257)]
    )
    tokenizer.save(str(folder / "tokenizer.json"))
    types = ["token_type_ids"] * (getattr(config, "type_vocab_size", 1) > 1)
    edit_json(
        folder / "tokenizer_config.json",
        tokenizer_class="PreTrainedTokenizerFast",
        model_input_names=["input_ids", "attention_mask", *types],
        model_max_length=200,
        pad_token="<pad>",
        eos_token="</s>",
        chat_template=None,
    )
    return model


def write_gguf(folder, path, architecture, pooling, describe=lambda writer: None):
    """Under the gguf package's names, and with a vocabulary as llama.cpp's converter writes it."""
    config = transformers.AutoConfig.from_pretrained(folder)
    writer = gguf.GGUFWriter(path, gguf.MODEL_ARCH_NAMES[architecture])
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(getattr(config, "layer_norm_eps", 1e-5))
    writer.add_token_type_count(getattr(config, "type_vocab_size", 1))
    writer.add_pooling_type(pooling)
    describe(writer)
    _add_vocabulary(writer, json.loads((folder / "tokenizer.json").read_text()))
    names = gguf.get_tensor_name_map(architecture, config.num_hidden_layers)
    for name, tensor in safetensors.numpy.load_file(folder / "model.safetensors").items():
        if not re.search("pooler|position_ids", name):
            shift = config.model_type == "gemma3_text" and "norm" in name
            endings = (".weight", ".bias")
            own = names.get_name(name, endings) or names.get_name(f"model.{name}", endings)
            writer.add_tensor(own, tensor + shift)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _add_vocabulary(writer, definition):
    model = definition["model"]
    special = {each["content"]: each["id"] for each in definition["added_tokens"]}
    if model["type"] == "Unigram":
        tokens, scores = map(list, zip(*model["vocab"], strict=True))
        writer.add_tokenizer_model("t5")
        writer.add_token_scores(scores)
        normalizer = tokenizers.Tokenizer.from_str(json.dumps(definition)).normalizer
        table = json.loads(normalizer.__getstate__())["precompiled_charsmap"]
        writer.add_precompiled_charsmap(base64.b64decode(table))
    else:
        ids = model["vocab"] | special
        tokens = sorted(ids, key=ids.get)
    types = [3 if token in special else 1 for token in tokens]
    if model["type"] == "WordPiece":
        writer.add_tokenizer_model("bert")
        tokens = [t if t in special else f"\u2581{t}".removeprefix("\u2581##") for t in tokens]
    else:
        writer.add_bos_token_id(special["<s>"])
        writer.add_eos_token_id(special["</s>"])
        writer.add_add_bos_token(True)
        writer.add_add_eos_token(True)
    if model["type"] == "BPE":
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("roberta-bpe")
        writer.add_token_merges(["\u0100 \u0100"])
        tokens, types = [*tokens, "\u0100\u0100"], [*types, 1]
    writer.add_token_list(tokens)
    writer.add_token_types(types)
