"""Prompts for fill-in-the-middle, whose form is told from the tokens that a model has."""

from collections.abc import Sequence

from foveal._text.tokenizer import Tokenizer

# Before the prefix, before the suffix, and before the middle.
_MARKERS = (
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, Granite 4, CodeGemma
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite 3
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    tuple(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")),  # DeepSeek
)
_FILE = "<|file_sep|>"
_ENDS = (_FILE, "<|repo_name|>", "<|fim_pad|>", "<fim_pad>", "<|file_separator|>", "<|endoftext|>")


def markers_of(tokenizer: Tokenizer) -> Sequence[str] | None:
    return next((own for own in _MARKERS if set(own) <= tokenizer.added_tokens.keys()), None)


def end_tokens(tokenizer: Tokenizer) -> list[int]:
    """A model that has filled the gap may go on to another file."""
    added = tokenizer.added_tokens
    return [added[text] for text in (*_ENDS, *(markers_of(tokenizer) or ())) if text in added]


def infill_prompt(
    tokenizer: Tokenizer,
    prefix: str,
    suffix: str,
    context: int,
    files: Sequence[tuple[str, str]] = (),
) -> list[int]:
    """Other `files`, as names and texts, go first: as many of the last as fill half the room."""
    if (markers := markers_of(tokenizer)) is None:
        raise ValueError("this model has no tokens for fill-in-the-middle, so it takes no suffix")
    defuse, has_files = tokenizer.defuse, _FILE in tokenizer.added_tokens

    def heading(name: str) -> str:
        return f"{_FILE}{defuse(name)}\n" if has_files else ""

    text = f"{markers[0]}{defuse(prefix)}{markers[1]}{defuse(suffix)}{markers[2]}"
    own = tokenizer.encode_rendered(heading("current") + text if files else text, context)
    room, earlier = (context - len(own)) // 2, []
    for name, body in reversed(files):
        if len(body) > 16 * room:  # too long to be worth tokenizing
            break
        tokens = tokenizer.encode_rendered(f"{heading(name)}{defuse(body)}\n")
        if (room := room - len(tokens)) < 0:
            break
        earlier.append(tokens)
    return tokenizer.encode("") + [token for each in reversed(earlier) for token in each] + own
