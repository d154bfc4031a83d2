from dataclasses import dataclass

from foveal._server.grammar import Grammar


@dataclass(frozen=True)
class ReasoningFormat:
    opening: str
    closing: str
    without: str = ""
    """How an answer begins that has no reasoning."""

    def markers(self) -> str:
        return self.opening + self.closing

    def rule(self, grammar: Grammar, is_open: bool) -> str:
        rest = f"{grammar.until(self.closing)} {grammar.SPACE}"
        if is_open:
            return rest
        whole = f"{grammar.literal(self.opening)} {rest}"
        return f"({whole} | {grammar.literal(self.without)})" if self.without else f"({whole})?"


THINK = ReasoningFormat("<think>", "</think>")
GEMMA = ReasoningFormat("<|channel>thought", "<channel|>")
HARMONY = ReasoningFormat(
    "<|channel|>analysis<|message|>",
    "<|end|><|start|>assistant<|channel|>final<|message|>",
    "<|channel|>final<|message|>",
)
