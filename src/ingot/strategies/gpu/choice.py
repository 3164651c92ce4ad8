"""Puts the recipe first that the estimate finds fastest. The rules' order stands unless another is clearly better."""

from ingot.machines import Gpu
from ingot.strategies.estimate import estimate
from ingot.strategies.problem import Problem
from ingot.strategies.recipe import Recipe


def fastest_first(recipes: list[Recipe], problem: Problem, gpu: Gpu) -> list[Recipe]:
    """An estimate takes milliseconds, so the search ends at a recipe that is close to the speed of memory."""
    costs = gpu.kernels.choice
    times: dict[Recipe, float] = {}
    for recipe in recipes[: costs.most_estimates] if recipes[1:] else ():
        launches = estimate(recipe.schedule(problem.fusion, gpu))
        # Without the start of one launch, so that small kernels differ too.
        times[recipe] = sum(each.us for each in launches) - gpu.kernels.estimate.start_us
        if times[recipe] <= costs.good_floor_ratio * launches[0].bounds["memory"]:
            break
    best = [recipe for recipe, us in times.items() if us <= costs.least_gain * min(times.values())]
    if best and best[0] is not recipes[0]:
        best.sort(key=times.__getitem__)
    return list(dict.fromkeys([*best[:1], *recipes]))
