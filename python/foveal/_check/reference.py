"""Attention, the delta rule and a random Llama, by their definitions in float64."""

import json
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]


def attention(
    q: Floats, k: Floats, v: Floats, seen: Floats, softcap: float | None = None
) -> Floats:
    """Of [heads, tokens, size]. `seen` is [queries, keys]."""
    k, v = (each.astype(float).repeat(len(q) // len(each), 0) for each in (k, v))
    scores = q @ k.swapaxes(1, 2) / np.sqrt(q.shape[-1])
    scores = np.where(seen, softcap * np.tanh(scores / softcap) if softcap else scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    out: Floats = weights @ v / weights.sum(-1, keepdims=True)
    return out


def delta_rule(q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats) -> Floats:
    """Of one head, with no scale."""
    state, rows = np.zeros((k.shape[-1], v.shape[-1])), []
    for query, key, value, decay, strength in zip(q, k, v, log_decay, beta, strict=True):
        state *= np.exp(decay)
        state += strength * np.outer(key, value - key @ state)
        rows.append(query @ state)
    return np.array(rows)


class Llama:
    """Its embedding is also its head."""

    HEAD_SIZE = 64
    EPSILON = 1e-5

    def __init__(self, width: int, layers: int, vocabulary: int, dtype: type = np.float32) -> None:
        self.width, self.layers, self.vocabulary = width, layers, vocabulary
        shapes: dict[str, tuple[int, ...]] = {"embed_tokens": (vocabulary, width), "norm": (width,)}
        for layer in range(layers):
            own: dict[str, tuple[int, ...]] = {
                "input_layernorm": (width,),
                "self_attn.q_proj": (width, width),
                "self_attn.k_proj": (width // 4, width),
                "self_attn.v_proj": (width // 4, width),
                "self_attn.o_proj": (width, width),
                "post_attention_layernorm": (width,),
                "mlp.gate_proj": (3 * width, width),
                "mlp.up_proj": (3 * width, width),
                "mlp.down_proj": (width, 3 * width),
            }
            shapes |= {f"layers.{layer}.{name}": shape for name, shape in own.items()}
        random = np.random.default_rng(0)

        def draw(shape: tuple[int, ...]) -> Floats:
            some = random.standard_normal(200_003) / np.sqrt(shape[-1]) + (len(shape) == 1)
            return np.resize(some.astype(dtype), shape)

        self.weights = {name: draw(shape) for name, shape in shapes.items()}

    def save(self, folder: Path) -> Path:
        config = {
            "model_type": "llama",
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": 3 * self.width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.width // self.HEAD_SIZE,
            "num_key_value_heads": self.width // self.HEAD_SIZE // 4,
            "max_position_embeddings": 1024,
            "rms_norm_eps": self.EPSILON,
            "tie_word_embeddings": True,
        }
        header, end = {}, 0
        for name, values in self.weights.items():
            header[f"model.{name}.weight"] = {
                "dtype": f"F{8 * values.itemsize}",
                "shape": values.shape,
                "data_offsets": [end, end := end + values.nbytes],
            }
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        with (folder / "model.safetensors").open("wb") as file:
            file.write(len(text).to_bytes(8, "little") + text)
            file.writelines(each.data for each in self.weights.values())
        return folder

    def logits(self, tokens: list[int]) -> Floats:
        x = self.weights["embed_tokens"][tokens].astype(float)
        for layer in range(self.layers):
            own = f"layers.{layer}."
            normed = self._norm(x, own + "input_layernorm")
            q, k, v = (
                (normed @ self.weights[f"{own}self_attn.{name}_proj"].T)
                .reshape(len(x), -1, self.HEAD_SIZE)
                .swapaxes(0, 1)
                for name in "qkv"
            )
            heads = attention(self._rotate(q), self._rotate(k), v, np.tri(len(x), dtype=bool))
            x += heads.swapaxes(0, 1).reshape(x.shape) @ self.weights[own + "self_attn.o_proj"].T
            normed = self._norm(x, own + "post_attention_layernorm")
            gate, up = (normed @ self.weights[f"{own}mlp.{name}_proj"].T for name in ("gate", "up"))
            x += gate / (1 + np.exp(-gate)) * up @ self.weights[own + "mlp.down_proj"].T
        logits: Floats = self._norm(x, "norm") @ self.weights["embed_tokens"].T
        return logits

    def _norm(self, x: Floats, name: str) -> Floats:
        normed: Floats = (
            x / np.sqrt((x * x).mean(-1, keepdims=True) + self.EPSILON) * self.weights[name]
        )
        return normed

    def _rotate(self, x: Floats) -> Floats:
        pairs = self.HEAD_SIZE // 2
        angles = np.outer(np.arange(x.shape[1]), 1e4 ** (-np.arange(pairs) / pairs))
        turned = (x[..., :pairs] + 1j * x[..., pairs:]) * np.exp(1j * angles)
        return np.concatenate([turned.real, turned.imag], -1)
