"""Plans programs at real sizes without running them, and counts what the plans would allocate and compute."""

from functools import partial

import torch

from ingot.compiler import machine_for, plan_graph
from ingot.frontend import private
from ingot.frontend.analysis.nodes import outputs_of, value_of
from ingot.frontend.trace import trace
from ingot.index import span
from ingot.ir.fusion import domain
from ingot.ir.graph import Call, Handle, operands_in
from ingot.ir.plan import Launch, RequireStrides, Tensor, owner, uses
from ingot.options import Options
from ingot.plan import economise
from ingot.plan.sizes import Sizes


def plans_of(f, *args, targets=("cpu", "sm_90a"), dynamic=False):
    """For each target, of the forward and of the backward if there is one. The tensors' memory is never touched."""
    plans = []

    def unfilled(node):
        if not isinstance(value := value_of(node), torch.Tensor):
            return private.hinted(value)
        return torch.empty_strided(*private.hinted((tuple(value.shape), value.stride())), dtype=value.dtype)

    def build(traced):
        for options in (Options.resolve(given={"target": target}) for target in targets):
            plans.append(economise(plan_graph(traced.graph, options), partial(machine_for, options=options)))
        return lambda _: [node and unfilled(node) for node in outputs_of(traced.module.graph)]

    result = torch.compile(
        f, backend=partial(trace, build=build, options=Options.resolve()), fullgraph=True, dynamic=dynamic
    )(*args)
    if isinstance(result, torch.Tensor) and result.requires_grad:
        torch.autograd.grad(result, [x for x in args if x.requires_grad], torch.empty_like(result))
    return plans


def peak_bytes(plan):
    sizes = Sizes(plan.hints)
    last = {owner(handle): at for at, step in enumerate(plan.steps) for handle in uses(step)}
    last |= dict.fromkeys(map(owner, operands_in(plan.outputs, Handle)), len(plan.steps))
    first = {step: at for at, step in enumerate(plan.steps)}
    made = {
        owner(step): sizes.of(span(step.shape, step.strides)) * step.dtype.size
        for step in plan.steps
        if isinstance(step, Tensor) or (isinstance(step, RequireStrides) and isinstance(step.source, Call))
    }
    return max(sum(size for each, size in made.items() if first[each] <= at <= last[each]) for at in first.values())


def elements_written(plan):
    """By its kernels."""
    sizes = Sizes(plan.hints)
    outputs = (output for step in plan.steps if isinstance(step, Launch) for output in step.fusion.outputs)
    return sum(sizes.count(domain(output.func)) for output in outputs)


def launches(plan):
    return [step for step in plan.steps if isinstance(step, Launch)]


def library_calls(plan):
    return [step.origin.op for step in plan.steps if isinstance(step, Call) and step.is_library]
