"""An embedding model's llama.cpp context, as a `Backend`."""

from collections.abc import Sequence

import llama_cpp
import numpy as np

from killcord.backend.llama.context import LlamaBackend
from killcord.backend.protocol import Chunk, Logits


class LlamaEmbedder(LlamaBackend):
    def step(self, chunks: Sequence[Chunk]) -> Logits:
        """Each chunk is a whole input. Returns the pooled vector of each."""
        assert self.info.embedding
        self._decode(chunks, all_outputs=True)
        shape = (self.info.embedding.dimensions,)
        pooled = (llama_cpp.llama_get_embeddings_seq(self._context, chunk.sequence_id) for chunk in chunks)
        return np.stack([np.ctypeslib.as_array(vector, shape) for vector in pooled])
