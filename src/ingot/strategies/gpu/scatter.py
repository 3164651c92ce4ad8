"""Scatters on a GPU. Those that may land anywhere are pointwise kernels, whose stores are atomic where they combine."""

from ingot.machines import Gpu
from ingot.strategies.gpu.common import wave_threads, whole_warps
from ingot.strategies.gpu.pointwise import flat
from ingot.strategies.problem import Problem, clamp, count, divide_up
from ingot.strategies.recipe import Recipe


def recipes(problem: Problem, gpu: Gpu) -> list[Recipe]:
    """Without vector atomics, neighbouring threads must hit neighbouring elements."""
    costs = gpu.kernels.scatter
    outputs = problem.fusion.outputs
    takes_vectors = all(
        each.scatter == "set" or gpu.adds_vectors(str(each.scatter), each.buffer.dtype) for each in outputs
    )
    lanes = problem.lanes(problem.axes) if takes_vectors else 1
    if takes_vectors and outputs[0].scatter != "set" and problem.axes and not outputs[1:]:
        # An atomic costs more than a load, so a wide index does not narrow it.
        lanes = max(lanes, problem.accesses[-1].longest_vector(problem.axes))
    vectors = divide_up(count(problem.axes), lanes)
    unroll = clamp(vectors // wave_threads(gpu), 1, costs.thread_elements // lanes)
    return [Recipe(flat, lanes=lanes, threads=whole_warps(vectors, costs.threads), unroll=unroll)]
