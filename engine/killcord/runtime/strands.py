"""One choice of an accepted request -> a job for the worker, and the assembler of its reply."""

import secrets
from collections.abc import Hashable

from killcord.decoding.assembly import Assembler
from killcord.decoding.guide import Guide
from killcord.decoding.sampler import Sampler
from killcord.runtime.job import Job, OnUpdate
from killcord.runtime.responders import Continuer, normalised
from killcord.runtime.run import Run, Strand
from killcord.runtime.runtime import Runtime
from killcord.values.embeddings import EmbeddingRequest
from killcord.values.events import FinishCause
from killcord.values.sequence import Sequence


def make_strand(run: Run, choice: int, owner: str, runtime: Runtime, on_update: OnUpdate) -> Strand:
    request, ready, info, tokenizer = run.request, run.ready, runtime.info, runtime.tokenizer
    assert ready
    prompt = ready.prepared.prompt
    if isinstance(request, EmbeddingRequest):
        return Strand(
            run, Job(run.id, choice, Sequence(prompt, 0), normalised, on_update, run.created_at), None
        )

    limit = request.max_tokens or info.default_max_tokens
    cause: FinishCause = "max_tokens" if request.max_tokens else "default_cap"
    if limit > info.ctx - run.prompt_tokens:
        limit, cause = info.ctx - run.prompt_tokens, "context_full"
    namespace: Hashable = ready.unique if request.namespace is None else (owner, request.namespace)
    sampling = info.sampling.of(request)
    seeded = request.seed is not None and sampling.temperature > 0
    banned = (*runtime.suppressed_tokens, *(tokenizer.end_tokens if request.ignore_eos else ()))
    sampler, guide = Sampler(request, sampling, choice, banned), None
    if (budget := ready.prepared.reasoning_limit) or ready.lease:
        guide = Guide(
            choice,
            sampler,
            runtime.texts.vocabulary if ready.lease else None,
            budget.watch().feed if budget else None,
            skips=request.logprobs is None,  # a token that is not sampled has no logprob
        )
    sequence = Sequence(
        prompt,
        limit,
        namespace,
        repeatable=seeded or sampling.temperature == 0,
        seeded=seeded,
        shortlist_suffices=guide is None and sampler.shortlist_suffices,
    )
    continuer = Continuer(sampler, guide, tokenizer.end_tokens, cause)
    assembler = Assembler(request, ready.prepared, secrets.token_hex(12), choice, tokenizer, sequence)
    job = Job(run.id, choice, sequence, continuer, on_update, run.created_at, ready.lease)
    job.worth_caching, job.may_stop_itself = request.namespace is not None, bool(request.stop_strings)
    return Strand(run, job, assembler)
