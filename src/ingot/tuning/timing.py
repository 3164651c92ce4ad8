"""Times rivals in alternation, so that a drifting clock or a busy neighbour slows them all alike."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median

import torch

from ingot.machines import Gpu, Machine

Work = Callable[[], object]
Laps = Callable[[Sequence[Work]], list[float]]  # runs each rival once, in order, and gives the seconds that each took

# These trade the time that tuning takes against its noise.
CLEAR_GAIN = 1.03  # a smaller one is within the spread of a median of so few rounds
BUDGET = 0.05  # seconds for one comparison, between the least and the most rounds
LEAST_ROUNDS = 5
MOST_ROUNDS = 21


@dataclass(frozen=True)
class Timer:
    card: str  # what the times hold for
    laps: Laps
    is_ready: Callable[[], bool] = lambda: True

    def seconds(self, works: Sequence[Work]) -> list[float]:
        """The median time of each rival. The first round is a warm-up, which only decides how many follow."""
        rounds = max(LEAST_ROUNDS, min(MOST_ROUNDS, int(BUDGET / (sum(self.laps(works)) or BUDGET))))
        laps = self.laps([*works] * rounds)
        return [median(laps[at :: len(works)]) for at in range(len(works))]


def clearly_faster(seconds: Sequence[float]) -> list[int]:
    """The rivals that clearly beat the first, which is the default. The fastest comes first."""
    return sorted((at for at, own in enumerate(seconds) if own * CLEAR_GAIN < seconds[0]), key=seconds.__getitem__)


def timer_for(device: str, machine: Machine) -> Timer | None:
    """The simulator has none: its times say nothing of a card's."""
    if torch.device(device).type == "cuda":
        return Timer(torch.cuda.get_device_name(device), partial(_card_laps, device), partial(_can_wait, device))
    return None if isinstance(machine, Gpu) else Timer(f"{torch.get_num_threads()} threads", _host_laps)


def _host_laps(works: Sequence[Work]) -> list[float]:
    laps = []
    for work in works:
        start = time.perf_counter()
        work()
        laps.append(time.perf_counter() - start)
    return laps


def _can_wait(device: str) -> bool:
    with torch.cuda.device(device):
        return not torch.cuda.is_current_stream_capturing()


def _card_laps(device: str, works: Sequence[Work]) -> list[float]:
    """Reading a large tensor empties L2, and keeps the card busy while the host queues the work that is timed.

    Writing it would leave lines to be written back, whose cost misleads the choice among short kernels.
    """
    sweep = torch.zeros(torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.float32, device=device)
    events = [(torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)) for _ in works]
    for work, (start, end) in zip(works, events, strict=True):
        sweep.sum()
        sweep.sum()
        start.record()
        work()
        end.record()
    events[-1][1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in events]
