"""A rank, for mpirun: rank.py JOBS.json. Rank 0 saves the logits of each job."""

import json
import sys
from pathlib import Path

import numpy as np

import foveal
from foveal import _native
from foveal._cli.loading import Loading
from stepping import decoded_logits, logits_together


def logits_of(llm, tokens):
    """Prefilled, and then of two sequences decoded together."""
    decoded = logits_together(llm, (tokens[:68], 60, 60), (tokens[60:128], 60, 60))
    return np.concatenate([llm.logits(tokens), *decoded])


def main():
    foveal.set_threads(1)
    cluster = _native.join_cluster()
    for job in json.loads(Path(sys.argv[1]).read_text()):
        if cluster.rank > 0:
            Loading(threads=1, **job["options"]).follow(job["model"], cluster)
            continue
        llm = foveal.LLM(job["model"], **job["options"])
        stepwise = []
        if job["options"].get("deterministic"):
            stepwise = decoded_logits(llm, job["tokens"][:20], 1)
        if job["options"].get("draft"):
            reply = llm.generate(job["tokens"][:40], max_tokens=60, repetition_penalty=0.1)
            stepwise = [reply.accepted_draft_tokens, *reply.token_ids]
        weights = llm._model.engine.footprint.weight_bytes
        np.savez(job["out"], logits=logits_of(llm, job["tokens"]), stepwise=stepwise, bytes=weights)
        cluster.dismiss()
    cluster.leave()


if __name__ == "__main__":
    main()
