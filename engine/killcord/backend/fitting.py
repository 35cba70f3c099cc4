"""Decides where a model's weights go and how large its memory is, from figures alone.

The choices stand on a ladder, from all that is wanted down to the least that runs. The highest rung that
fits is taken: fewer ids and slots, then a smaller pool, then experts in RAM, and then whole layers.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import NamedTuple

from killcord.backend.protocol import MOST_FILLERS
from killcord.values.errors import ModelError
from killcord.values.memory_plan import size_text
from killcord.values.settings import AGENT_TOKENS, DEFAULT_SLOTS, MAX_SEQUENCES, Settings

BATCH = 512
_OFFLOADING_BATCH = 1024  # Each batch copies the weights in RAM to the GPU, so fewer batches are quicker.
_SMALLEST_POOL = 2048
_POOL_RUNGS = 32
_LONGEST_EMBEDDED = 8192
_FEWEST_SLOTS = 4
_SPARE_IDS = 8
_TOKENS_PER_ID = 512
_MOST_SPARE_ID_BYTES = 2**30
_WINDOWS_SHARE = 0.03  # of all memory, for more windows than the fewest: cached sequences never use theirs
_ROLLBACK = 3  # tokens. Each costs every sequence id one more recurrent state.


class Footprint(NamedTuple):
    """Bytes in one memory."""

    weights: int = 0
    context: int = 0
    compute: int = 0


def added(*footprints: Footprint) -> Footprint:
    return Footprint(*map(sum, zip(*footprints, strict=True)))


class Memory(NamedTuple):
    name: str
    room: int  # what is planned for
    most: int  # what settings can force, which leaves no margin
    is_in_ram: bool = False  # as an integrated GPU's is


@dataclass(frozen=True)
class ModelFacts:
    """Each layer's bytes of weights, with the output as the last layer."""

    name: str
    length: int
    dense: Sequence[int]
    experts: Sequence[int]
    has_window: bool = False
    has_state: bool = False
    can_fork: bool = True
    embeds: bool = False
    has_proposer: bool = False


@dataclass(frozen=True)
class Placement:
    pool: int
    batch: int
    slots: int
    sequence_ids: int  # for the cache
    own_ids: int  # beyond those: for fillers and marks, and one of them for copying cells through
    rollback: int = 0
    layers: tuple[int, ...] = ()  # on each device, which are the model's last ones
    host_experts: int = 0  # so many first layers have their experts in RAM
    is_paged: bool = False  # the weights do not fit the RAM, and so must stay as they are in their file

    @property
    def ids(self) -> int:
        return self.sequence_ids + self.own_ids


class Fitted(NamedTuple):
    placement: Placement
    footprints: Sequence[Footprint]
    id_bytes: int  # of one sequence's window and state
    given_up: tuple[str, ...]


# In each device's memory, and last in RAM.
Measure = Callable[[Placement], Sequence[Footprint]]


class Fitter:
    def __init__(
        self, model: ModelFacts, settings: Settings, devices: Sequence[Memory], ram: Memory, measure: Measure
    ) -> None:
        self._model = model
        self._settings = settings
        self._devices = devices
        self._ram = ram
        self._measure = cache(measure)
        self._layer_context = 0  # bytes of the last rung that was measured, by which layers are shared out
        self._computes = [0] * len(devices)

    def fit(self) -> Fitted:
        id_rungs, id_bytes = self._id_rungs(best := self._best())
        pool_rungs = [
            replace(id_rungs[-1], pool=pool) for pool in self._smaller_pools(best.pool, self._floor())
        ]
        sizes = [*id_rungs, *pool_rungs]
        placement = self._offloaded(on_devices := self._first(sizes, self._fits))
        if not self._fits(placement):
            pools = [placement.pool, *self._smaller_pools(placement.pool, self._floor(_SMALLEST_POOL))]
            rungs = [replace(placement, pool=pool) for pool in pools]
            if self._fits(placement := self._first(rungs, self._fits)):
                again = self._offloaded(replace(on_devices, pool=placement.pool))  # More may fit on them now.
                placement = again if self._fits(again) else placement
            else:
                placement = replace(self._first(rungs, self._leaves_room_for_paging), is_paged=True)
        if overflow := self._overflow(placement):
            raise ModelError(overflow)
        given_up = tuple(self._given_up(best, placement))
        return Fitted(placement, self._measure(placement), id_bytes, given_up)

    def _best(self) -> Placement:
        model, settings = self._model, self._settings
        slots, batch = settings.slots or DEFAULT_SLOTS, settings.batch or BATCH
        pool = settings.kv_tokens or max(min(settings.ctx or model.length, model.length), AGENT_TOKENS)
        if model.embeds:  # Nothing outlasts a step, so the pool is one batch, which must hold any one input.
            pool = batch = max(BATCH, min(settings.ctx or _LONGEST_EMBEDDED, model.length))
        ids = max((settings.kv_tokens or min(pool, AGENT_TOKENS)) // _TOKENS_PER_ID, slots + _SPARE_IDS)
        own = int(not model.embeds and slots < MAX_SEQUENCES - 1)
        if model.can_fork and 1 < slots < MAX_SEQUENCES - MOST_FILLERS:
            own = MOST_FILLERS
        ids = min(ids if model.can_fork else slots + 1, min(batch, MAX_SEQUENCES) - own)
        rollback = _ROLLBACK if model.has_state and model.has_proposer else 0
        best = Placement(pool, batch, slots, ids, own, rollback, host_experts=settings.cpu_moe_layers or 0)
        return self._with_layers(best, settings.gpu_layers)

    def _id_rungs(self, best: Placement) -> tuple[list[Placement], int]:
        """Under plain attention an id costs next to nothing, so none is given up."""
        if not (self._model.has_state or self._model.has_window):
            return [best], 0
        spare = range(best.sequence_ids, best.slots, -1)
        rungs = [replace(best, sequence_ids=ids) for ids in spare if ids >= best.slots + _SPARE_IDS] or [best]
        rungs += [
            replace(best, sequence_ids=ids, rollback=0) for ids in spare if ids <= best.slots + _SPARE_IDS
        ]
        fewest = self._settings.slots or _FEWEST_SLOTS
        rungs += [
            replace(rungs[-1], slots=slots, sequence_ids=slots + 1, own_ids=min(1, best.own_ids))
            for slots in range(best.slots, fewest - 1, -1)
        ]
        least, more = rungs[-1], replace(rungs[-1], sequence_ids=rungs[-1].sequence_ids + 1)
        if more.ids > MAX_SEQUENCES:
            return rungs, 0
        contexts = [sum(footprint.context for footprint in self._measure(one)) for one in (least, more)]
        id_bytes = contexts[1] - contexts[0]

        def is_worth_it(rung: Placement) -> bool:
            if self._model.has_window:
                return (rung.ids - least.ids) * id_bytes <= _WINDOWS_SHARE * sum(
                    map(sum, self._measure(least))
                )
            spare_bytes = (rung.sequence_ids - best.slots - _SPARE_IDS) * id_bytes * (1 + rung.rollback)
            return spare_bytes <= _MOST_SPARE_ID_BYTES

        return list(filter(is_worth_it, rungs)), id_bytes

    def _floor(self, default: int = AGENT_TOKENS) -> int:
        """The smallest pool that the settings allow."""
        if self._settings.ctx:
            default = max(_SMALLEST_POOL, min(self._settings.ctx, self._model.length))
        return self._settings.kv_tokens or min(default, max(_SMALLEST_POOL, self._model.length))

    def _smaller_pools(self, pool: int, floor: int) -> list[int]:
        if self._model.embeds or floor >= pool:
            return []
        step = max(1, pool // _POOL_RUNGS // 1024) * 1024
        return [*range((pool - 1) // step * step, floor, -step), floor]

    def _offloaded(self, placement: Placement) -> Placement:
        if self._fits_devices(placement):
            return placement
        return self._first(list(self._offloads(placement)), self._fits_devices)

    def _offloads(self, placement: Placement) -> Iterator[Placement]:
        """From one that has all on the devices."""
        settings, count, batch = self._settings, len(self._model.dense), placement.batch
        yield (placement := self._with_layers(placement, settings.gpu_layers, anew=True))
        if not self._model.embeds:
            placement = replace(placement, batch=settings.batch or _OFFLOADING_BATCH)
        if settings.cpu_moe_layers is None:
            for layer in (layer for layer, size in enumerate(self._model.experts) if size):
                placement = self._with_layers(replace(placement, host_experts=layer + 1), settings.gpu_layers)
                yield placement
        if settings.gpu_layers is None:
            yield from (self._with_layers(placement, layers) for layers in reversed(range(1, count)))
            yield replace(placement, layers=(), host_experts=0, batch=batch)

    def _with_layers(self, placement: Placement, count: int | None, *, anew: bool = False) -> Placement:
        """Shares out the last layers so that each device is about equally full."""
        model, devices = self._model, self._devices
        if anew:
            *footprints, _ = self._measure(placement)
            self._layer_context = sum(one.context for one in footprints) // max(1, sum(placement.layers))
            self._computes = [one.compute for one in footprints]
        layers = range(len(model.dense))[
            0 if count is None or count < 0 else max(0, len(model.dense) - count) :
        ]
        sizes = [
            model.dense[layer]
            + model.experts[layer] * (layer >= placement.host_experts)
            + self._layer_context
            for layer in layers
        ]
        shares = [max(1, one.room - compute) for one, compute in zip(devices, self._computes, strict=True)]
        if len(devices) > 1 and (split := self._settings.tensor_shares):
            sizes, shares = [1] * len(sizes), [math.ceil(1e6 * share) for share in split]
        middles = [end - size / 2 for end, size in zip(accumulate(sizes), sizes, strict=True)]
        ends = [bisect_left(middles, sum(sizes) * end / sum(shares)) for end in accumulate(shares)]
        counts = [end - start for start, end in pairwise([0, *ends])]
        return replace(placement, layers=(*counts, *[0] * (len(devices) - len(counts))))

    def _first(self, rungs: Sequence[Placement], fits: Callable[[Placement], bool]) -> Placement:
        """Or else the last. Measuring is slow, and the top one usually fits."""
        return rungs[0] if fits(rungs[0]) else rungs[bisect_left(rungs, True, hi=len(rungs) - 1, key=fits)]

    def _fits_devices(self, placement: Placement) -> bool:
        used = map(sum, self._measure(placement))
        return not placement.layers or all(next(used) <= device.room for device in self._devices)

    def _fits(self, placement: Placement) -> bool:
        """A pool beyond what an agent needs leaves as much RAM again to the cache and to other programs."""
        used = self._in_ram(placement)
        spared = used.context if placement.pool > self._floor() else 0
        return self._fits_devices(placement) and sum(used) + spared <= self._ram.room

    def _leaves_room_for_paging(self, placement: Placement) -> bool:
        """Where the weights alone are too large, the system reads them from their file again and again."""
        used = self._in_ram(placement)
        return 4 * (used.context + used.compute) <= self._ram.room

    def _in_ram(self, placement: Placement) -> Footprint:
        *footprints, own = self._measure(placement)
        shared = [one for one, device in zip(footprints, self._devices, strict=True) if device.is_in_ram]
        return added(own, *shared)

    def _overflow(self, placement: Placement) -> str | None:
        in_ram = self._in_ram(placement)
        pageable = in_ram.weights if self._settings.load_mode in (None, "mmap") else 0
        needs = [*map(sum, self._measure(placement)[:-1]), sum(in_ram) - pageable]
        for memory, need in zip([*self._devices, self._ram], needs, strict=True):
            if need > memory.most:
                layers = "" if memory is self._ram else ", or leave out --gpu-layers and --cpu-moe-layers"
                return (
                    f"{self._model.name} with a pool of {placement.pool} tokens needs {size_text(need)} "
                    f"of {memory.name}, which has {size_text(memory.most)} for it: "
                    f"lower --kv-tokens, --ctx or --slots{layers}"
                )
        return None

    def _given_up(self, best: Placement, chosen: Placement) -> Iterator[str]:
        length, count = min(self._model.length, best.pool), len(self._model.dense)
        if chosen.slots < best.slots:
            yield f"{chosen.slots} slots in place of {best.slots}, since each has memory of its own (--slots)"
        if chosen.pool < length:
            yield f"a pool of {chosen.pool} tokens in place of {length} (--ctx, or a smaller --kv-type)"
        if chosen.host_experts > best.host_experts:
            yield f"the experts of {chosen.host_experts} layers are in RAM (--cpu-moe-layers, --ctx)"
        if sum(chosen.layers) < sum(best.layers):
            yield f"{count - sum(chosen.layers)} of {count} layers are in RAM (--gpu-layers, --ctx)"
        if not self._fits(chosen):
            yield "there is too little memory free for a margin, so it may be slow or fail (a smaller quant)"
