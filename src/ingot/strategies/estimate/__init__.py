"""How long a scheduled kernel takes on a GPU. Products on tensor cores have their own estimate, in `gemm/cost.py`.

sample.py     runs the addresses of one block in NumPy, and counts requests and sectors
counts.py     adds those up for a launch, with its arithmetic
occupancy.py  how many blocks fit an SM
launch.py     turns all that into microseconds
"""

from ingot.machines import Gpu
from ingot.schedule import Schedule
from ingot.schedule.launches import launch_numbers
from ingot.strategies.estimate.counts import Counts
from ingot.strategies.estimate.launch import Estimate, estimate_launch
from ingot.strategies.estimate.occupancy import resources_of

__all__ = ["Estimate", "estimate", "estimate_us"]


def estimate(s: Schedule) -> list[Estimate]:
    """One for each launch."""
    assert isinstance(s.machine, Gpu)
    numbers = launch_numbers(s)
    launches = ([stage for stage in s.stages if numbers[stage] == n] for n in sorted(set(numbers.values())))
    return [estimate_launch(Counts(stages), resources_of(stages), s.machine) for stages in launches]


def estimate_us(s: Schedule) -> float:
    return sum(each.us for each in estimate(s))
