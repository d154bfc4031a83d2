"""Tokenizers with any markers and template, and replies that are drawn from a grammar."""

import random
from pathlib import Path

import numpy as np
import tokenizers

from foveal._native import Finish
from foveal._text.constraint import Constraint, GrammarCompiler
from foveal._text.conversation import Chat, Conversation
from foveal._text.dialects import Dialect
from foveal._text.messages import read_messages
from foveal._text.parser import Parser
from foveal._text.parts import joined
from foveal._text.tokenizer import Tokenizer

END = "</s>"


def byte_tokenizer(template=None, special=(), added=()):
    """One token for each byte, and one for each marker."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    own = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    own.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.decoder = tokenizers.decoders.ByteLevel()
    own.add_special_tokens([END, *special])
    own.add_tokens(list(added))
    return Tokenizer(Path("bytes"), own.to_str(), {"eos_token": END, "chat_template": template})


def chat_tokens(tokenizer, messages, variables=()):
    chat = Chat(read_messages(messages), variables=dict(variables))
    return Conversation(tokenizer, Dialect(tokenizer), chat, 10**6).prompt


def spelled(tokenizer, token_ids):
    return b"".join(map(tokenizer.bytes_of, token_ids)).decode()


def compiled(tokenizer, grammar):
    return GrammarCompiler(tokenizer, 0, tokenizer.end_tokens).compile(grammar)


def parse(tokenizer, syntax, reply, stop=(), finish=Finish.STOP):
    """A reply, as text or tokens, to (kind or the tool's name, text) for each of its blocks."""
    parser, parts = Parser(tokenizer, syntax, stop), []
    for token in tokenizer.encode(reply) if isinstance(reply, str) else reply:
        parts += [] if parser.stopped else parser.take(token)
    return [
        (part.name or part.kind, part.text) for part in joined(parts + parser.take(None, finish))
    ]


def draw(tokenizer, matcher, seed, snippets=()):
    """A reply that the grammar allows. It often tries a snippet, with its markers or in bytes."""
    chance, constraint = random.Random(seed), Constraint(tokenizer.size, matcher)
    of_byte = {tokenizer.bytes_of(token)[0]: token for token in range(256)}
    texts = [*snippets, *'"]}']
    phrases = [[of_byte[byte] for byte in text.encode()] for text in texts]
    phrases += [tokenizer.encode(text) for text in (*texts, *tokenizer.added_tokens)]
    reply, wanted = [], []
    while len(reply) < 50_000:
        bits = np.frombuffer(constraint(reply[-1] if reply else None), np.uint8)
        constraint.check()
        allowed = np.flatnonzero(np.unpackbits(bits, bitorder="little")).tolist()
        if not wanted or wanted[0] not in allowed:
            possible = [phrase for phrase in phrases if phrase[0] in allowed]
            is_phrase = possible and chance.random() < 0.5
            wanted = list(chance.choice(possible)) if is_phrase else [chance.choice(allowed)]
        if wanted[0] in tokenizer.end_tokens:
            return reply
        reply.append(wanted.pop(0))
    raise AssertionError(f"no end to {spelled(tokenizer, reply[:200])!r}")
