"""Convolutions with few channels in a group, as sums over taps that `strategies/depthwise/` writes out in patches."""

from dataclasses import replace

from ingot import strategies
from ingot.index import ONE, Var, product
from ingot.ir.combiners import folding, tap_sum
from ingot.ir.convolution import Convolution, ConvolutionArg
from ingot.ir.funcs import Func, Map, Reduce, View
from ingot.ir.rewrite import rewrite
from ingot.ir.values import apply, cast, read
from ingot.machines import Cpu, Gpu, Machine
from ingot.plan.context import Context
from ingot.plan.convolution.definition import FEATURES, FILTER, result_of, sum_of, summed_in
from ingot.plan.convolution.family import Family
from ingot.plan.convolution.stencil_choice import beats_aten, have_dense_channels, library_us
from ingot.plan.convolution.trimming import with_used_results, without_zeros
from ingot.plan.editing import GraphEdit
from ingot.plan.fusion.extract import extract
from ingot.plan.fusion.group import Group, align, single
from ingot.plan.fusion.inline import Definition
from ingot.plan.layout.strides import dense_strides
from ingot.plan.rewrites.matching import sources


def _suits(convolution: Convolution, context: Context) -> bool:
    machine = context.machine(convolution.device)
    geometry = convolution.geometry
    products = product((*geometry.filter[1:], geometry.group_features)).constant
    has_points = product((geometry.features[0], *geometry.features[2:])) is not ONE
    if not (has_points and 1 < (products or 0) <= machine.kernels.depthwise.most_taps):
        return False
    if context.options.convolution == "ingot":
        return True
    if isinstance(machine, Cpu):
        return beats_aten(convolution, machine, context.sizes)
    theirs = library_us(convolution, machine, context.sizes)
    costs = machine.kernels.depthwise
    if theirs is None:
        return False
    if len(geometry.taps) == 1 and int(geometry.taps[0]) <= costs.most_repeated_taps:  # the front end counts on this
        return True
    return alone_us(convolution, machine, context) <= costs.most_library_share * theirs


def alone_us(convolution: Convolution, gpu: Gpu, context: Context) -> float:
    """With nothing fused. The planner then joins other work to it only where that is estimated to save time."""
    *copies, total, result = _funcs(convolution, convolution.operands, gpu)
    sums, rounds = (single(func, Definition(func.bodies, {}, func is total), None) for func in (total, result))
    group = Group([member for each in align(sums, rounds, [total]) for member in each.members])
    fusion = extract(group, {(result, 0)}, context).fusion
    return strategies.least_us(context.sizes.traced(fusion), gpu) + len(copies) * gpu.rates.launch_us


def _expand(convolution: Convolution, edit: GraphEdit, context: Context) -> Func:
    operands = convolution.operands
    if convolution.computes is FEATURES:
        convolution = with_used_results(convolution, edit.graph, context.sizes)
    elif convolution.computes is FILTER:
        operands[FEATURES] = without_zeros(operands[FEATURES])
    for view in (view for view in operands.values() if _is_an_epilogue(view, context)):
        edit.pin(view.func)
    funcs = _funcs(convolution, operands, context.machine(convolution.device))
    for func in map(edit.insert, funcs):
        if isinstance(func, Map):
            edit.pin(func)
    return funcs[-1]


def _is_an_epilogue(view: View, context: Context) -> bool:
    """Whether a GEMM of ours can compute it on its way out. A stencil would do that again for each patch's halo."""
    sizes = context.sizes
    found = {access.func for access in sources(view.at(view.axes))}
    reductions = [func for func in found if isinstance(func, Reduce)]
    is_fed = all(func.is_tiled and sizes.count(func.axes) == sizes.count(view.func.axes) for func in reductions)
    return bool(reductions) and is_fed


def _funcs(convolution: Convolution, operands: dict[ConvolutionArg, View], machine: Machine) -> list[Func]:
    """The last two are the sum and the result."""
    funcs: list[Func] = []
    most_uncopied = machine.kernels.depthwise.most_uncopied_taps if isinstance(machine, Gpu) else 0
    wide = summed_in(convolution.dtype)
    taps = int(product(convolution.geometry.filter[1:]))
    if FILTER in operands and taps > most_uncopied and any(have_dense_channels(convolution)):
        funcs.append(_features_innermost(operands[FILTER], convolution))
        operands = operands | {FILTER: View.of(funcs[-1])}
    total = sum_of(convolution, operands, tap_sum(wide, taps * (convolution.computes is FILTER)))
    value = read(total, total.axes)
    if convolution.computes is FILTER and operands[FEATURES].shape != convolution.geometry.features:
        funcs.append(_over_the_zeros(convolution, operands[FEATURES]))
        value = apply("add", value, read(funcs[-1], total.axes))
    return [*funcs, total, result_of(convolution, value)]


def _features_innermost(weights: View, convolution: Convolution) -> Map:
    """Neighbouring threads have neighbouring channels, whose weights a long filter puts in different cache lines."""
    return Map(
        name=f"{convolution.name}_filter",
        axes=weights.axes,
        body=cast(weights.at(weights.axes), summed_in(weights.dtype)),
        strides=dense_strides(weights.shape, [0, *reversed(range(1, len(weights.shape)))]),
        device=convolution.device,
        origin=convolution.origin,
    )


def _over_the_zeros(convolution: Convolution, trimmed: View) -> Reduce:
    """The part of a weight's gradient that trimming left out. It is zero, or NaN if the image is not finite there."""
    whole = sum_of(convolution, convolution.operands, folding("add", summed_in(convolution.dtype)))
    *outer, last = whole.reduced
    rest = Var(last.name, last.extent - trimmed.shape[-1])
    elements = rewrite(whole.elements, indices={last: trimmed.shape[-1] + rest})
    return replace(whole, name=f"{whole.name}_rest", reduced=(*outer, rest), elements=elements)


STENCILS = Family(_suits, _expand, lambda *_: True)
