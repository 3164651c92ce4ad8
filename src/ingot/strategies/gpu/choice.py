"""Puts the recipe first that the estimate finds fastest. The rules' order stands unless another is clearly better."""

from ingot.machines import Gpu
from ingot.strategies.estimate import estimate_us
from ingot.strategies.problem import Problem, most
from ingot.strategies.recipe import Recipe


def fastest_first(recipes: list[Recipe], problem: Problem, gpu: Gpu) -> list[Recipe]:
    """An estimate takes milliseconds, so the search ends at a recipe that is close to the speed of memory."""
    costs = gpu.kernels.choice
    moved = {each.buffer: min(each.bytes, most(each.buffer.size) * each.element_bytes) for each in problem.heavy}
    floor = sum(moved.values()) / gpu.rates.memory_bytes_per_us
    times: dict[Recipe, float] = {}
    for recipe in recipes[: costs.most_estimates] if recipes[1:] else ():
        # Without the start of one launch, so that small kernels differ too.
        times[recipe] = estimate_us(recipe.schedule(problem.fusion, gpu)) - gpu.kernels.estimate.start_us
        if times[recipe] <= costs.good_floor_ratio * floor:
            break
    best = [recipe for recipe, us in times.items() if us <= costs.least_gain * min(times.values())]
    if best and best[0] is not recipes[0]:
        best.sort(key=times.__getitem__)
    return list(dict.fromkeys([*best[:1], *recipes]))
