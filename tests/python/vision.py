"""Small random models that see, with transformers' own processors."""

import base64
import io

import numpy as np
import tokenizers
import torch
import transformers
from PIL import Image, ImageDraw

import checkpoints
import families
from families import FAMILIES

TEMPLATE = (
    "<s>{% for message in messages %}{{ message.role }}:"
    "{% if message.content is string %} {{ message.content }}{% else %}"
    "{% for part in message.content %}"
    "{% if part.type == 'image' %}IMAGE{% else %}[{{ part.text }}]{% endif %}{% endfor %}"
    "{% endif %}</s>{% endfor %}assistant:"
)
VIT = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
SIGLIP = VIT | {"image_size": 48, "patch_size": 4, "layer_norm_eps": 1e-3}
QWEN = {"hidden_size": 64, "intermediate_size": 96, "depth": 3, "num_heads": 4, "patch_size": 4}
QWEN |= {"num_position_embeddings": 49, "out_hidden_size": 96}
GEMMA4 = VIT | {"num_key_value_heads": 4, "head_dim": 16, "patch_size": 4}
GEMMA4 |= {"position_embedding_size": 640}
M_ROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [8, 5, 3]}
BOTH_WAYS = {"use_bidirectional_attention": "vision"}

# The model_type, the text model's settings, and the tower's.
SEEING = {
    "idefics3": ("idefics3", {"model_type": "llama"}, SIGLIP),
    "smolvlm": ("smolvlm", {"model_type": "llama"}, SIGLIP),
    "qwen3_vl": (
        "qwen3_vl",
        {"head_dim": 32, "rope_parameters": M_ROPE},
        QWEN | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_vl_moe": (
        "qwen3_vl_moe",
        {"head_dim": 32, "rope_parameters": M_ROPE, "num_experts": 6, "num_experts_per_tok": 2}
        | {"moe_intermediate_size": 32},
        QWEN | {"deepstack_visual_indexes": [0, 1, 2]},
    ),
    "qwen3_5": (
        "qwen3_5",
        families.QWEN3_5
        | {"rope_parameters": M_ROPE | {"partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}},
        QWEN,
    ),
    "gemma3": ("gemma3", FAMILIES["gemma3"][1] | {"sliding_window": 30}, SIGLIP),
    "gemma4": ("gemma4", FAMILIES["gemma4"][1], GEMMA4 | {"use_clipped_linears": True}),
    "gemma4_moe": ("gemma4", FAMILIES["gemma4_moe"][1] | BOTH_WAYS, GEMMA4 | {"standardize": True}),
    "gemma4_unified": (
        "gemma4_unified",
        families.GEMMA4 | BOTH_WAYS,
        {"patch_size": 4, "mm_embed_dim": 64, "output_proj_dims": 64, "mm_posemb_size": 80},
    ),
}


def _tokenizer(markup, special=(), **named):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    own = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    own.add_special_tokens(["<s>", "</s>", *special, *named.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=own,
        bos_token="<s>",
        pad_token="</s>",
        extra_special_tokens=named,
        chat_template=TEMPLATE.replace("IMAGE", markup),
    )


def _processor(kind):
    """With the keys of the whole model's config that go with it."""
    colours = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
    if kind in ("idefics3", "smolvlm"):
        tokens = ["<image>", "<fake_token_around_image>", "<global-img>", "<row_1_col_1>"]
        sizes = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
        images = transformers.Idefics3ImageProcessorPil(**sizes, **colours)
        own = transformers.Idefics3Processor(images, _tokenizer("<image>", tokens), 16)
        return own, {"scale_factor": 3}
    if kind.startswith("qwen"):
        tokens = ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]
        sizes = {"size": {"shortest_edge": 32 * 32, "longest_edge": 160 * 160}, "patch_size": 4}
        images = transformers.Qwen2VLImageProcessorPil(**sizes, **colours)
        tokenizer = _tokenizer("".join(tokens[:3]), tokens)
        own = transformers.Qwen3VLProcessor(images, tokenizer, transformers.Qwen3VLVideoProcessor())
        names = ("vision_start_token_id", "vision_end_token_id", "video_token_id")
        return own, {name: getattr(own, name) for name in names}
    if kind == "gemma3":
        tokens = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
        tokenizer = _tokenizer("<start_of_image>", **tokens, image_token="<image_soft_token>")
        images = transformers.Gemma3ImageProcessorPil(size={"height": 48, "width": 48}, **colours)
        own = transformers.Gemma3Processor(images, tokenizer, image_seq_length=36)
        return own, {"mm_tokens_per_image": 36, "image_token_index": tokenizer.image_token_id}
    tokens = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    tokens |= {"audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>"}
    name, pil = ("Gemma4", "Pil") if kind == "gemma4" else ("Gemma4Unified", "")
    own = getattr(transformers, f"{name}Processor")(
        getattr(transformers, f"{name}AudioFeatureExtractor")(),
        getattr(transformers, f"{name}ImageProcessor{pil}")(patch_size=4, max_soft_tokens=70),
        _tokenizer("<|image|>", **tokens),
        getattr(transformers, f"{name}VideoProcessor")(),
    )
    return own, {"audio_config": None}


class Seeing:
    def __init__(self, name, folder, padding=7):
        kind, text, vision = SEEING[name]
        self.folder = folder
        self.processor, own = _processor(kind)
        self.processor.chat_template = self.processor.tokenizer.chat_template
        if kind != "gemma3":
            own["image_token_id"] = self.processor.image_token_id
        text = checkpoints.SIZES | families.SIZES | {"pad_token_id": padding} | text
        config = transformers.AutoConfig.for_model(
            kind, text_config=text, vision_config=dict(vision), pad_token_id=padding, **own
        )
        torch.manual_seed(0)
        self.model = transformers.AutoModelForImageTextToText.from_config(
            config, attn_implementation="eager"
        ).eval()
        checkpoints.randomize(self.model, kind)
        for key, buffer in self.model.named_buffers():
            if key.endswith(("_min", "_max")):
                buffer.uniform_(1, 2).mul_(-1 if key.endswith("_min") else 1)
            if key.endswith(("std_bias", "std_scale")):
                buffer.normal_(1, 0.3)
        self.model.save_pretrained(folder)
        self.processor.save_pretrained(folder)

    def inputs(self, messages):
        return processed(self.processor, messages)

    def logprobs(self, messages, reply):
        return logits_before_each(self.model, self.inputs(messages), reply).log_softmax(-1)


def processed(processor, messages):
    parts = [
        part for each in messages if isinstance(each["content"], list) for part in each["content"]
    ]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    images = [part["image"] for part in parts if part["type"] == "image"]
    return processor(text=text, images=[images], add_special_tokens=False, return_tensors="pt")


@torch.no_grad()
def logits_before_each(model, inputs, reply):
    more = torch.tensor([reply[:-1]], dtype=torch.int64)
    own = {key: value for key, value in inputs.items() if key != "attention_mask"}
    for key in own.keys() & {"input_ids", "token_type_ids", "mm_token_type_ids"}:
        own[key] = torch.cat([own[key], more * (key == "input_ids")], 1)
    if model.config.model_type == "gemma4_unified":
        # Its forward() alone lets an image see both ways in full layers too, against its own docs.
        embeddings, kinds = model.get_input_embeddings()(own["input_ids"]), own["mm_token_type_ids"]
        own["attention_mask"] = model.create_masks_for_generate(
            model.config, embeddings, None, None, None, mm_token_type_ids=kinds
        )
    return model(**own, use_cache=False).logits[0, -len(reply) :]


def noise(width, height, seed=0):
    """Smooth enough to survive resizing."""
    values = np.random.default_rng(seed).integers(256, size=(height // 4 + 1, width // 4 + 1, 3))
    return Image.fromarray(values.astype(np.uint8)).resize((width, height))


def drawing(shape, colour, size=(512, 384)):
    picture = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    if shape == "circle":
        ImageDraw.Draw(picture).circle((x, y), radius, colour)
    else:
        sides = {"triangle": 3, "square": 4}[shape]
        ImageDraw.Draw(picture).regular_polygon((x, y, radius), sides, fill=colour)
    return picture


def ask(*content):
    """A user's message, from texts and images."""
    parts = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in content
    ]
    return {"role": "user", "content": parts}


def file_of(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def in_base64(image):
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def data_url(image):
    return f"data:image/png;base64,{in_base64(image)}"
