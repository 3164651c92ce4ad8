"""Chooses among the GEMM kernels and their configs, by estimates of their times."""

from collections.abc import Callable, Hashable
from dataclasses import asdict

from ingot.ir.contractions import contractions
from ingot.ir.funcs import Reduce
from ingot.ir.fusion import Fusion, domain
from ingot.machines import Gpu
from ingot.strategies.by_text import by_text
from ingot.strategies.gemm import grouped, tiny
from ingot.strategies.gemm.candidates import timed_configs
from ingot.strategies.gemm.config import GemmConfig
from ingot.strategies.gemm.persistent import tensor_cores
from ingot.strategies.gemm.problem import GemmProblem
from ingot.strategies.gemm.skinny import SkinnyConfig, streamed
from ingot.strategies.gemm.skinny_cost import timed_skinny_configs
from ingot.strategies.gpu import tall
from ingot.strategies.problem import Problem, count
from ingot.strategies.recipe import Recipe

Config = GemmConfig | SkinnyConfig


def recipes(fusion: Fusion, gpu: Gpu) -> list[Recipe]:
    """The most promising first. There are none if the fusion is better off as an ordinary reduction."""
    if not contractions(fusion.funcs):
        return []
    if not suits_tensor_cores(GemmProblem(fusion), gpu):
        return tiny.recipes(Problem(fusion), gpu)
    configs = [config for _, config in ranked(fusion, gpu)]
    best = configs[: gpu.gemm.tiles.tuned_best]
    shapes = _best_of_each(configs, _shape)[: gpu.gemm.tiles.tuned_shapes]
    return [_recipe(config) for config in dict.fromkeys([*best, *shapes, *_best_of_each(configs, type)])]


def suits_tensor_cores(gemm: GemmProblem, gpu: Gpu) -> bool:
    """They show only the sums, so nothing else may range over K, as a Func that keeps the terms does."""
    if grouped.is_grouped(gemm):
        return True
    funcs = gemm.fusion.funcs
    exempt = {*(each.func for each in gemm.products), *gemm.prelude}
    if any(not set(domain(func)) <= set(gemm.results) for func in funcs if func not in exempt):
        return False
    if not gemm.has_windows and tall.suits(Problem(gemm.fusion), gpu, beside_tensor_cores=True):
        return False
    return not tiny.is_tiny(count(gemm.results), gpu) or sum(isinstance(func, Reduce) for func in funcs) > 1


@by_text(256)
def ranked(fusion: Fusion, gpu: Gpu) -> list[tuple[float, Config]]:
    """The configs of both tensor-core kernels with their estimated times, the fastest first."""
    problems = [GemmProblem(fusion)]
    if grouped.is_grouped(problems[0]):
        return sorted(grouped.timed_grouped_configs(problems[0], gpu), key=lambda pair: pair[0])
    if count(problems[0].m) <= gpu.gemm.skinny.most_n:  # tiles can be narrow only along N
        problems.append(GemmProblem(fusion, swap_ab=True))
    timed: list[tuple[float, Config]] = []
    for gemm in problems:
        timed += timed_configs(gemm, gpu)
        timed += timed_skinny_configs(gemm, gpu)
    return sorted(timed, key=lambda pair: pair[0])


def _recipe(config: Config) -> Recipe:
    return Recipe(tensor_cores if isinstance(config, GemmConfig) else streamed, **asdict(config))


def _shape(config: Config) -> Hashable:
    """The knobs whose effect is hardest to foresee."""
    if isinstance(config, SkinnyConfig):
        return config.tile_m, config.tile_n, config.warps
    return config.tile_m, config.tile_n, config.ping_pong, config.cluster, bool(config.deferred)


def _best_of_each(configs: list[Config], kind: Callable[[Config], Hashable]) -> list[Config]:
    best: dict[Hashable, Config] = {}
    for config in configs:
        best.setdefault(kind(config), config)
    return list(best.values())
