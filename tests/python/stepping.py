"""Logits from steps of chosen shapes, through the scheduler."""

import numpy as np

from foveal import _native


def logits_together(llm, *runs):
    """Each run is (tokens, prompt, first). It prefills `prompt` of its tokens, decodes the rest one
    a step, and gives the logits after those from `first` on."""
    engine, tickets = llm._model.engine, []
    for tokens, prompt, first in runs:
        forced = [*tokens[prompt:], 0][: llm.context - prompt]
        generation = _native.Generation(tokens[:prompt], engine.info.sampling, len(forced), [])
        generation.forced_tokens, generation.logits_from = forced, first
        tickets.append(engine.submit(generation))
    results = []
    for ticket in tickets:
        steps = engine.receive(ticket)
        while steps[-1].finish == _native.Finish.NONE:
            steps += engine.receive(ticket)
        engine.close(ticket)
        logits = np.concatenate([step.take_logits() for step in steps])
        results.append(logits.reshape(-1, engine.info.vocabulary))
    return results


def decoded_logits(llm, tokens, prompt, first=0):
    return logits_together(llm, (tokens, prompt, first))[0]
