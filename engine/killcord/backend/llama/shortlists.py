"""Has the device pick each output's largest logits, so that whole rows are not copied back and searched.

llama.cpp takes a sampler for each sequence id, and plans its memory anew after any change to them.
So either all ids have one or none has, and the same one serves every request that it is enough for.
"""

import ctypes
from typing import Any

import llama_cpp
import numpy as np

from killcord.backend.llama.batch import view_rows
from killcord.backend.protocol import SHORTLIST, Rows

_Chain = Any  # the binding names this pointer type only for type checkers


class DeviceTopK:
    def __init__(self) -> None:
        self._chains: list[_Chain] = []

    def include_in(self, params: llama_cpp.llama_context_params) -> None:
        """A lack of device memory is an error when a context opens, but would end the process later."""
        self.free()
        self._chains = [_new_chain() for _ in range(params.n_seq_max)]
        params.n_samplers = params.n_seq_max
        pointers = (ctypes.cast(chain, ctypes.c_void_p) for chain in self._chains)
        configs = map(llama_cpp.llama_sampler_seq_config, range(params.n_seq_max), pointers)
        params.samplers = (llama_cpp.llama_sampler_seq_config * params.n_seq_max)(*configs)
        params.n_outputs_max_per_seq = 1  # This binds only a sequence that has a sampler.

    def was_accepted(self) -> bool:
        """By the context that has just opened. llama.cpp tells this only by a mark on the sampler's name."""
        links = (llama_cpp.llama_sampler_chain_get(chain, 0) for chain in self._chains)
        return any(llama_cpp.llama_sampler_name(link).startswith(b"+") for link in links)

    def attach(self, context: llama_cpp.llama_context_p) -> None:
        if not self._chains:  # A chain can be set only once, so each time needs new ones.
            self._chains = [_new_chain() for _ in range(llama_cpp.llama_n_seq_max(context))]
            for sequence_id, chain in enumerate(self._chains):
                llama_cpp.llama_set_sampler(context, sequence_id, chain)

    def detach(self, context: llama_cpp.llama_context_p) -> None:
        for sequence_id in range(len(self._chains)):
            llama_cpp.llama_set_sampler(context, sequence_id, None)
        self.free()

    def free(self) -> None:
        while self._chains:
            llama_cpp.llama_sampler_free(self._chains.pop())


def read_shortlists(context: llama_cpp.llama_context_p, outputs: int, vocabulary: int) -> Rows:
    """Each lies at the start of a row that is as wide as the vocabulary."""
    logits = llama_cpp.llama_get_sampled_logits_ith(context, -outputs)
    tokens = llama_cpp.llama_get_sampled_candidates_ith(context, -outputs)
    return Rows(
        view_rows(logits, (outputs, vocabulary), np.float32)[:, :SHORTLIST],
        view_rows(tokens, (outputs, vocabulary), np.int32)[:, :SHORTLIST],
    )


def _new_chain() -> _Chain:
    chain = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
    llama_cpp.llama_sampler_chain_add(chain, llama_cpp.llama_sampler_init_top_k(SHORTLIST))
    return chain
