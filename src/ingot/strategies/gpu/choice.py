"""Puts the recipe first that the estimate finds fastest. The rules' order stands unless another is clearly better."""

from ingot.ir.fusion import Fusion
from ingot.machines import Gpu
from ingot.strategies.by_text import by_text
from ingot.strategies.estimate import estimate_us
from ingot.strategies.problem import Problem, most
from ingot.strategies.recipe import Recipe


@by_text(2048)
def recipe_us(fusion: Fusion, recipe: Recipe, gpu: Gpu) -> float:
    return estimate_us(recipe.schedule(fusion, gpu))


def moving_us(problem: Problem, gpu: Gpu) -> float:
    """To move its larger tensors once."""
    moved = {each.buffer: min(each.bytes, most(each.buffer.size) * each.element_bytes) for each in problem.heavy}
    return sum(moved.values()) / gpu.rates.memory_bytes_per_us


def fastest_first(recipes: list[Recipe], problem: Problem, gpu: Gpu, enough_us: float) -> list[Recipe]:
    """An estimate takes milliseconds, so the search ends at a recipe that is fast enough, or near the floor."""
    costs = gpu.kernels.choice
    start = gpu.kernels.estimate.start_us  # left out, so that small kernels differ too
    good = max(enough_us - start, costs.good_floor_ratio * moving_us(problem, gpu))
    times: dict[Recipe, float] = {}
    for recipe in recipes[: costs.most_estimates] if recipes[1:] else ():
        times[recipe] = recipe_us(problem.fusion, recipe, gpu) - start
        if times[recipe] <= good:
            break
    best = [recipe for recipe, us in times.items() if us <= costs.least_gain * min(times.values())]
    if best and best[0] is not recipes[0]:
        best.sort(key=times.__getitem__)
    return list(dict.fromkeys([*best[:1], *recipes]))
