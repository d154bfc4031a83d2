"""How models set their reasoning apart."""

from dataclasses import dataclass

from foveal._text.grammar import Grammar


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    sign: str
    """In the source of a template that uses it."""
    padding: tuple[str, str, str] = ("", "", "")
    """As its templates write it: after the opening, before the closing, and after that."""
    answer: str = ""
    """What begins the text for the user."""
    key: str = "reasoning_content"
    """Under which its templates look for a message's reasoning."""
    others: tuple[str, ...] = ()

    def markers(self) -> tuple[str, ...]:
        return self.opening, self.closing, self.answer, *self.others

    def rule(self, grammar: Grammar, is_open: bool) -> str:
        rest = f"{grammar.until(self.closing)} {grammar.SPACE * bool(self.padding[2])}"
        return rest if is_open else f"({grammar.literal(self.opening)} {rest})?"


THINK = ReasoningFormat("<think>", "</think>", "</think>", ("\n", "\n", "\n\n"))
MISTRAL = ReasoningFormat("[THINK]", "[/THINK]", "[/THINK]")
GEMMA = ReasoningFormat("<|channel>thought", "<channel|>", "<channel|>", ("\n", "\n", ""))
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant",
    "<|channel|>final",
    answer="<|channel|>final<|message|>",
    key="thinking",
    others=("<|constrain|>", "<|call|>", "<|return|>"),
)
FORMATS = THINK, MISTRAL, GEMMA, HARMONY
