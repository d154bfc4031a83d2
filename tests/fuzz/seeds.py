"""Writes a folder of first inputs for each fuzzer: a model of each family, as small as it gets."""

import sys
import tempfile
from pathlib import Path

from families import FAMILIES, family_model
from gguf_files import write_gguf

SIZES = {
    "vocab_size": 4,
    "hidden_size": 12,
    "intermediate_size": 4,
    "num_hidden_layers": 2,
    "head_dim": 2,
}
LATENT = {"kv_lora_rank": 4, "qk_nope_head_dim": 2, "qk_rope_head_dim": 2, "v_head_dim": 2}

gguf_seeds, safetensors_seeds = (Path(sys.argv[1], name) for name in ("gguf", "safetensors"))
for seeds in (gguf_seeds, safetensors_seeds):
    seeds.mkdir(parents=True, exist_ok=True)
for name, (_, settings) in FAMILIES.items():
    smaller = LATENT | {"moe_intermediate_size": 2}
    model = family_model(name, **SIZES | {key: smaller[key] for key in smaller.keys() & settings})
    write_gguf(model, gguf_seeds / name)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        files = (Path(folder, file).read_bytes() for file in ("config.json", "model.safetensors"))
        (safetensors_seeds / name).write_bytes(b"\0".join(files))
