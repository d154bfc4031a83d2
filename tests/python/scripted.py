"""A model whose layers do nothing, and whose head follows each token with a script's next."""

import json

import torch

from checkpoints import random_model
from texts import END, byte_tokenizer

TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}{# </think> #}:"


def write_scripted(folder, script, special=()):
    tokenizer = byte_tokenizer(added=script, special=special)
    tokens = [tokenizer.added_tokens[text] for text in (*script, END)]
    model = random_model(spread=0, max_position_embeddings=2048)
    with torch.no_grad():
        places = torch.zeros(model.config.vocab_size, dtype=torch.long)
        places[tokens] = torch.arange(1, len(tokens) + 1)
        model.model.embed_tokens.weight[range(len(places)), places] = 1
        model.lm_head.weight[tokens, range(len(tokens))] = 1
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_text(tokenizer.definition)
    settings = {"eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
