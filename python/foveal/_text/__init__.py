"""Between text and token ids: tokenizers, chat templates, grammars, and the parser of replies."""
