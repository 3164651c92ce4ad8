"""The persistent kernel's configs for a grouped product. Each is timed as if the groups were all of one length."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from functools import cache, partial

from ingot.index import Loaded, Var, as_expr, stride_of
from ingot.ir.contractions import Role, contractions
from ingot.ir.fusion import Fusion, domain
from ingot.ir.groups import TILE_HEIGHTS, row_groups
from ingot.ir.specialise import rebuilt
from ingot.ir.values import Value, const
from ingot.machines import Gpu
from ingot.strategies.gemm.candidates import timed_configs
from ingot.strategies.gemm.config import GemmConfig
from ingot.strategies.gemm.cost import persistent_us
from ingot.strategies.gemm.problem import GemmProblem
from ingot.strategies.problem import count, divide_up, most


class _Banded(GemmConfig):
    """The step `band` takes any width, whether or not that divides the number of tiles."""

    def band(self, gemm: GemmProblem, gpu: Gpu) -> int:
        return min(divide_up(count(gemm.m), self.cluster_m), gpu.gemm.tiles.band_elements // self.cluster_m)


def is_grouped(gemm: GemmProblem) -> bool:
    return gemm.row_group is not None or gemm.k_mask is not None


def is_grouped_gemm(fusion: Fusion) -> bool:
    """Whether all that is grouped in it is products that the persistent kernel can take."""
    products = contractions(fusion.funcs)
    if not products or not is_grouped(gemm := GemmProblem(fusion)):
        return False
    if gemm.row_group is None:
        return True
    grouped = [func for func in fusion.funcs if row_groups(func.bodies)]
    return len(grouped) == len(products) and all(set(each.roles.m) == set(gemm.m) for each in gemm.products)


def timed_grouped_configs(gemm: GemmProblem, gpu: Gpu) -> Iterator[tuple[float, GemmConfig]]:
    """Ping-pong and a deferred epilogue number their steps in closed form, so they need every tile's K to be alike."""
    configs = [config for _, config in timed_configs(gemm, gpu) if config.split_k == 1]
    even = cache(partial(with_even_groups, gemm))
    if gemm.row_group is None:
        for config in (config for config in configs if not (config.ping_pong or config.deferred)):
            yield persistent_us(config, even(gemm.tile_k), gpu), config
        return
    for config in dict.fromkeys(replace(each, raster_m=True) for each in configs if each.cluster_m in TILE_HEIGHTS):
        yield persistent_us(_Banded(**asdict(config)), even(config.cluster_m), gpu), config


def with_even_groups(gemm: GemmProblem, tile: int) -> GemmProblem:
    """A plain problem with as much work, if on average a group leaves half of its last `tile` empty."""
    fusion = gemm.fusion
    known: dict[Value, Value] = {}
    if gemm.row_group is not None:
        ragged, rows = gemm.m, count(gemm.m)
        groups = min(most(gemm.row_group.groups), rows)
        length = max(rows + groups * tile // 2, groups * tile)
        known[gemm.row_group] = const(0, gemm.row_group.dtype)
    else:
        assert gemm.k_mask is not None
        ragged, groups = gemm.k, count(gemm.batch)
        length = divide_up(count(ragged), groups) + tile // 2
        (margin,) = gemm.k_mask.margins
        for bound in (leaf for leaf in margin.leaves if isinstance(leaf, Loaded)):
            source: Value = bound.source  # type: ignore[assignment]
            known[source] = const(count(ragged) * (stride_of(margin, bound) is as_expr(1)), source.dtype)
    axes = {axis: axis for func in fusion.funcs for axis in domain(func)}
    axes[ragged[0]] = Var(ragged[0].name, as_expr(divide_up(length, count(ragged[1:]))))
    even = GemmProblem(rebuilt(fusion, {}, axes, {buffer: buffer for buffer in fusion.parameters}, known))
    # It reads one group's operands over and over, where each group has its own.
    own = (each for each in even.operands if gemm.row_group is None or each.role is Role.N)
    even.traffic += (groups - 1) * sum(operand.bytes for operand in own)
    return even
