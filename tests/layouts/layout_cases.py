"""Runs programs with NaN in all fresh memory, and looks at their plans."""

from contextlib import suppress

import pytest
import torch
from torch.utils._pytree import tree_leaves

from ingot.compiler import plan_graph
from ingot.frontend.trace import trace
from ingot.ir.graph import Call
from ingot.ir.plan import Launch, Tensor
from ingot.options import Options

HOPPER = [("cpu", "sm_90a"), pytest.param("cuda", "auto", marks=pytest.mark.gpu)]
AMPERE = [("cpu", "sm_80"), pytest.param("cuda", "sm_80", marks=pytest.mark.gpu)]


def exact(*shape, dtype=torch.bfloat16, device="cpu", grad=False):
    """Small integers, whose sums are the same in any order."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, generator=generator).to(device, dtype).requires_grad_(grad)


def blank(*shape, dtype=torch.bfloat16, grad=False):
    """For planning only. Its pages are never touched, so it can be large."""
    return torch.empty(shape, dtype=dtype).requires_grad_(grad)


def assert_as_eager(found, expected, tolerance=0.0):
    for got, want in zip(tree_leaves(found), tree_leaves(expected), strict=True):
        assert got.squeeze().stride() == want.squeeze().stride()
        scale = float(want.detach().nan_to_num(0, 0, 0).abs().max())
        torch.testing.assert_close(got, want, rtol=tolerance, atol=tolerance * scale, equal_nan=True)


def with_gradients(f, *args):
    outputs = tree_leaves(f(*args))
    tangents = [exact(*out.shape, dtype=out.dtype, device=out.device) for out in outputs]
    return outputs, torch.autograd.grad(outputs, [arg for arg in args if arg.requires_grad], tangents)


class _Planned(Exception):
    pass


def plans_of(f, *args, **options):
    """The forward's plan, and the backward's if there is one. Nothing is built or run."""
    plans = []

    def build(traced):
        plans.append(plan_graph(traced.graph, Options.resolve(given=options)))
        if traced.graph.backward_info:
            traced.graph.backward_info.padded = plans[-1].padded

        def stop(arguments):
            raise _Planned

        return stop

    torch.compiler.reset()
    with suppress(_Planned), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        torch.compile(f, backend=lambda gm, inputs: trace(gm, inputs, build), dynamic=False)(*args)
    return plans


def layouts(plan):
    """The shape and strides of each tensor that a plan allocates."""
    tensors = (step for step in plan.steps if isinstance(step, Tensor))
    return [(tuple(map(int, each.shape)), tuple(map(int, each.strides))) for each in tensors]


def launches(plan):
    return [step for step in plan.steps if isinstance(step, Launch)]


def library_calls(plan):
    return [step for step in plan.steps if isinstance(step, Call) and step.is_library]


def is_padded(plan):
    return any("constant_pad_nd" in origin.op for launch in launches(plan) for origin in launch.origins)
