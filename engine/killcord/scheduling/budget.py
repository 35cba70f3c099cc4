"""How many tokens a step may have, and when prompts must let the streams catch up.

A batch is the largest that fits the step's target, or larger where that is measured to be more efficient.
"""

from killcord.backend.protocol import BackendInfo
from killcord.scheduling import tuning
from killcord.scheduling.cost import Load, StepCost, Trials


class Budget:
    def __init__(self, model: BackendInfo, step_seconds: float) -> None:
        self.cost = StepCost(model)
        self._model = model
        self._target = step_seconds
        self._doublings = Trials()  # by the size that is doubled to
        self._last = (0, 0, 0.0)  # the last step with a prompt: its tokens, where that got to, its seconds
        self._owed = 0.0  # seconds, to the streams
        self._streams_waited = False
        self._calm_seconds = 0.0

    @property
    def allows_prompts(self) -> bool:
        return self._owed <= tuning.MOST_OWED_SECONDS and not self._streams_waited

    @property
    def allows_long_prompts(self) -> bool:
        return not self._owed

    @property
    def allows_long_steps(self) -> bool:
        """For a prompt that is alone. They are quicker, and a newcomer can interrupt one."""
        return self._model.interruptible and self._calm_seconds <= 0

    def room(self, load: Load, start: int, wanted: int) -> int:
        """How many of a prompt's wanted tokens, from `start` on, may join a step that has this load."""
        size, target = tuning.SMALLEST_BATCH, max(self._target, 2 * self.cost.stream_seconds(load))
        while 2 * size <= self._model.max_batch:
            seconds = self.cost.seconds(load.with_prompt(start, max(0, 2 * size - load.tokens)))
            if seconds > target and size - load.streams >= tuning.SMALLEST_BATCH // 2:
                if self._doublings.is_due(size) and self._can_try(size, load, start, wanted):
                    size = size if self._last[:2] == (size // 2, start) else size // 2
                    break
                if not self._pays_to_double(size, seconds):
                    break
            size *= 2
        return max(0, min(wanted, size - load.tokens))

    def room_for_forced(self, depth: int) -> int:
        """How many forced tokens may join a step. They keep to its target, and to half the largest batch."""
        size = tuning.SMALLEST_BATCH // 2
        while 4 * size <= self._model.max_batch and self.cost.prompt_seconds(depth, 2 * size) <= self._target:
            size *= 2
        return size

    def _pays_to_double(self, size: int, seconds: float) -> bool:
        """Judged by the doubling before it, so that no step is made too long just to find out."""
        ratios, within = self._doublings.ratios, seconds * self.cost.overrun <= tuning.STRETCH * self._target
        if (ratio := ratios.get(size, ratios.get(2 * size))) is None:
            return within
        return 1 - ratio / 2 >= (tuning.WORTH_STRETCHING if within else tuning.WORTH_ANY_WAIT)

    def _can_try(self, size: int, load: Load, start: int, wanted: int) -> bool:
        """Whether this prompt can take a batch of half the size and then one of the whole."""
        is_comparable = size > self._model.tile or start < tuning.SHALLOW
        return is_comparable and wanted >= size and 4 * load.tokens <= size

    def spend(self, load: Load, start: int, seconds: float, *, streams_waited: bool) -> None:
        """After every step. `start` is where its first prompt stood."""
        on_streams = seconds
        if load.prompt_tokens:
            on_streams *= min(1, self.cost.stream_seconds(load) / self.cost.seconds(load))
            if self._last[:2] == (load.tokens / 2, start):
                self._doublings.add(load.tokens, self._last[2], seconds)
            self._doublings.count_step()
            self._last = (load.tokens, start + load.prompt_tokens, seconds)
        owed = self._owed + tuning.STREAMS_SHARE * (seconds - on_streams) - on_streams
        self._owed = max(0, owed) if load.streams or streams_waited else 0
        self._streams_waited = streams_waited
        self._calm_seconds -= seconds

    def waste(self, start: int, count: int) -> None:
        """Streams get back the time of a prompt that was left, so leavers cannot crowd out those who stay."""
        owed = self._owed + self.cost.prompt_seconds(start, count)
        self._owed = max(self._owed, min(owed, tuning.MOST_OWED_SECONDS))

    def interrupted(self) -> None:
        self._calm_seconds = tuning.CALM_SECONDS
