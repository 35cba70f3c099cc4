"""A model on stand-ins for GPUs, for the tests that take any loader."""

from dataclasses import replace

from killcord.backend.llama.loader import LlamaLoader

# A shape, how many devices it gets, and its settings.
PLACED = {
    "on a GPU": ("tiny-llama", 1, {}),
    "hybrid on two GPUs": ("tiny-qwen35", 2, {"tensor_split": "1,1"}),
    "window partly on a GPU": ("tiny-gemma3", 1, {"gpu_layers": 3}),
}


class Placed:
    def __init__(self, name, request):
        shape, devices, settings = PLACED[name]
        self.path = request.getfixturevalue("tiny_model")(shape)
        self._settings = settings | {"rpc": ",".join(request.getfixturevalue("two_stand_ins")[:devices])}

    def load(self, settings, report):
        backend = LlamaLoader(self.path).load(replace(settings, **self._settings), report)
        assert all(share.weights for share in backend.info.plan.shares)
        return backend
