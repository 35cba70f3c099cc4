"""Where a model goes, and what it takes there."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class DeviceShare:
    """In bytes, on one GPU or in RAM. A head or draft model is included."""

    name: str
    layers: int  # the output counts as one
    weights: int
    context: int  # the pool, and each sequence id's window or state
    compute: int
    room: int  # what was free for it, less a margin

    @property
    def total(self) -> int:
        return self.weights + self.context + self.compute


@dataclass(frozen=True, slots=True)
class MemoryPlan:
    """The last of the `shares` is RAM. Each of `given_up` names the flag that changes it."""

    description: str
    shares: tuple[DeviceShare, ...]
    host_expert_layers: int
    ctx: int
    kv_tokens: int
    slots: int
    sequence_ids: int
    batch: int
    given_up: tuple[str, ...]

    def lines(self) -> list[str]:
        """For people to read."""
        lines = [
            f"{share.name}: {share.layers} layers; weights {size_text(share.weights)}, context "
            f"{size_text(share.context)}, compute {size_text(share.compute)}, of {size_text(share.room)} free"
            for share in self.shares
        ]
        if self.host_expert_layers:
            lines[-1] += f"; the experts of {self.host_expert_layers} layers"
        lines.append(
            f"{self.slots} slots, up to {self.ctx} tokens a request, a pool of {self.kv_tokens} tokens, "
            f"{self.sequence_ids} sequence ids, batches of up to {self.batch}"
        )
        return lines + [f"Given up: {what}" for what in self.given_up]


def size_text(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
