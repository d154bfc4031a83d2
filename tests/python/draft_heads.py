"""Random draft heads from transformers' own modules, in float64, and the files that hold them."""

import copy

import gguf
import numpy as np
import safetensors.torch
import torch
import transformers
from transformers.modeling_layers import MtpLayer

from checkpoints import edit_json, randomize
from families import family_model
from gguf_files import write_gguf

QWEN_NAMES = {
    "enorm": "pre_fc_norm_embedding",
    "hnorm": "pre_fc_norm_hidden",
    "eh_proj": "fc",
    "shared_head.norm": "norm",
}


class Mtp:
    """A model of three layers, whose last is the block of its head."""

    def __init__(self, name):
        self.is_qwen = name.startswith("qwen")
        types = {"layer_types": ["linear_attention", "full_attention", "full_attention"]}
        self.whole = family_model(name, **types if self.is_qwen else {})
        inner = self.whole.model
        self.head = MtpLayer(self.whole.config, lambda *_: torch.nn.Identity(), type(inner.norm), 2)
        randomize(self.head, self.whole.config.model_type)
        self.tensors = {
            name.replace("post_norm", "shared_head.norm").removesuffix(".weight"): tensor.clone()
            for name, tensor in self.head.state_dict().items()
        }
        self.model = copy.deepcopy(self.whole).double()
        self.model.set_experts_implementation("eager")
        self.head.double().mtp_block = self.model.model.layers.pop(2)

    def save(self, folder):
        self.whole.save_pretrained(folder)
        edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=1)
        tensors = safetensors.torch.load_file(folder / "model.safetensors")
        for name, tensor in self.tensors.items():
            place = f"mtp.{QWEN_NAMES[name]}" if self.is_qwen else f"model.layers.2.{name}"
            tensors[f"{place}.weight"] = tensor
        if self.is_qwen:
            tensors = {
                name.replace("language_model.", "").replace(
                    "model.layers.2.", "mtp.layers.0."
                ): each
                for name, each in tensors.items()
            }
        safetensors.torch.save_file(tensors, folder / "model.safetensors")
        return folder

    def save_gguf(self, path):
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GLM4_MOE, 3)

        def add_head(writer):
            writer.add_nextn_predict_layers(1)
            for name, tensor in self.tensors.items():
                values = tensor.numpy() + np.float32(self.is_qwen and "norm" in name)
                writer.add_tensor(f"{names.get_name(f'model.layers.2.{name}')}.weight", values)

        return write_gguf(self.whole, path, extra=add_head)

    @torch.no_grad()
    def chain(self, tokens, depth):
        """The head's logits for each of the next tokens, as it follows its own first choices."""
        inner, tokens = self.model.model, list(tokens)
        hidden = inner(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
        for _ in range(depth):
            positions = torch.arange(1, len(tokens))[None]
            mask = torch.full([len(tokens) - 1] * 2, -torch.inf).triu(1)[None, None].double()
            if hasattr(inner.config, "index_topk"):  # whose mask counts the tokens so far
                mask = torch.arange(len(tokens))[None]
            turns = inner.rotary_emb(hidden, positions)
            embedded = inner.embed_tokens(torch.tensor([tokens[1:]]))
            last = self.head(embedded, hidden, turns, mask, positions, None)[:, -1:]
            yield (logits := self.model.lm_head(last)[0, 0])
            hidden = torch.cat([hidden, last], 1)
            tokens.append(int(logits.argmax()))


class Assistant:
    def __init__(self, name):
        self.whole = family_model(name, sliding_window=100)
        settings = self.whole.config.to_dict() | {
            "hidden_size": 64,
            "num_attention_heads": 2,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
            "enable_moe_block": False,
            "use_double_wide_mlp": False,
            "num_kv_shared_layers": 4,
            "final_logit_softcapping": None,
        }
        config = transformers.Gemma4AssistantConfig(text_config=settings, backbone_hidden_size=96)
        self.own = randomize(transformers.Gemma4AssistantForCausalLM(config), "gemma4").eval()
        self.model, self.head = (copy.deepcopy(each).double() for each in (self.whole, self.own))
        self.model.set_experts_implementation("eager")

    @torch.no_grad()
    def chain(self, tokens, depth):
        inner, token = self.model.model, tokens[-1]
        before = inner(torch.tensor([tokens[:-1]]), return_shared_kv_states=True)
        hidden = before.last_hidden_state[:, -1:]
        for _ in range(depth):
            after = self.head(
                inputs_embeds=torch.cat([inner.embed_tokens(torch.tensor([[token]])), hidden], -1),
                position_ids=torch.tensor([[len(tokens) - 1]]),
                shared_kv_states=before.shared_kv_states,
            )
            yield after.logits[0, 0]
            hidden, token = after.last_hidden_state, int(after.logits.argmax())
