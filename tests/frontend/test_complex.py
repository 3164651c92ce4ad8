"""Complex tensors as pairs of reals: what fuses, and that a caller cannot tell."""

import itertools
import math
import re

import pytest
import torch
import torch.nn.functional as F
from complex_cases import ROTATIONS, llama, table_for, turns, wan
from torch.utils._pytree import tree_leaves

import ingot


def observed(f, args):
    """The results, gradients and inputs after the call, and the results' strides, marks and shared memory."""
    args = [x.detach().clone().requires_grad_(x.requires_grad) for x in args]
    results = tree_leaves(f(*args))
    leaves, roots = ([x for x in xs if x.requires_grad] for xs in (args, results))
    seeds = [torch.arange(y.numel(), device=y.device).cos().view(y.shape) for y in roots]
    seeds = [(seed * (1 - 2j) if y.is_complex() else seed).to(y.dtype) for seed, y in zip(seeds, roots, strict=True)]
    gradients = torch.autograd.grad(roots, leaves, seeds, allow_unused=True) if roots else ()
    storages = [x.untyped_storage().data_ptr() for x in (*args, *results)]
    forms = [(y.squeeze().stride(), y.is_conj(), y.is_neg(), y.storage_offset()) for y in results]
    return (results, gradients, args), (forms, [storages.index(each) for each in storages])


def assert_as_eager(compiled, f, *args):
    (values, form), (expected_values, expected_form) = observed(compiled, args), observed(f, args)
    torch.testing.assert_close(values, expected_values, equal_nan=True)
    assert form == expected_form


def complexes(place, *shape, grad=False):
    return torch.randn(shape, dtype=torch.complex64, device=place.device, requires_grad=grad)


def quick(*chosen, among):
    return [pytest.param(each, marks=() if each in chosen else pytest.mark.slow) for each in among]


@pytest.mark.parametrize("rotation", quick(llama, wan, among=ROTATIONS))
def test_rotary_positions_agree(rotation, place):
    x = torch.randn(2, 8, 2, 16, device=place.device, requires_grad=True)
    assert_as_eager(place.compile(rotation, fullgraph=True), rotation, x, table_for(rotation, 8, 16).to(place.device))


@pytest.mark.parametrize("rotation", ROTATIONS)
def test_rotary_positions_store_nothing_large_and_move_whole_vectors(rotation):
    x = torch.empty(2, 512, 16, 128, dtype=torch.bfloat16, requires_grad=True)
    report = ingot.explain(rotation, x, table_for(rotation, 512, 128), target="sm_90a")
    assert not report.library_calls
    assert all(math.prod(buffer.shape) <= x.numel() // 16 for buffer in report.buffers)
    if rotation is not wan:  # whose vectors are set by float64
        accesses = [each for kernel in report.kernels for each in re.findall(r"(.{4})\b(?:in|out)\d+\[", kernel.source)]
        assert set(accesses) == {"4*)&"}


def test_the_backward_of_learned_turns_keeps_the_narrow_input(reference):
    x = torch.randn(2, 8, 2, 16, dtype=torch.bfloat16, requires_grad=True)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        torch.compile(llama, backend=reference)(x, turns(12, 16).requires_grad_())
    assert max(each.nbytes for each in saved) == x.nbytes


def test_a_sum_across_memory_is_ours_and_a_transpose_on_the_cpu_is_not(agrees):
    z = torch.randn(12, 20, dtype=torch.complex64)
    agrees(lambda z: (z.sum(0), z.mH.contiguous()), (z,), library=["aten.clone.default"])


def arithmetic(z, w, x):
    return torch.where(x > 0, (z.conj() * x + 1j) * w, 2 - z / w).sum(1), (-z).to(torch.complex128).imag * 2j


def views(z, w, x):
    y = z.T * w[:, None]
    first, second = y.conj().split(3)
    return y, first, second[1].imag, torch.view_as_real(y)[::2], z[1:].mH, z.conj().imag + 1


def movement(z, w, x):
    rows = torch.cat([z, x, w.expand(2, -1)])[torch.tensor([9, 0, 4], device=z.device)]
    return F.pad(rows.flip(1).roll(1, 0), (1, 2)), torch.stack([z, z.conj()], -1)


def beside_ffts(z, w, x):
    return torch.fft.irfft(torch.fft.rfft(x)[:, 1:] * w[:3].conj()), torch.fft.fft(torch.polar(x, 2 * x).T).real + 1


@pytest.mark.parametrize("f", [arithmetic, views, movement, beside_ffts])
def test_programs_agree_and_call_only_ffts(f, place):
    x = torch.randn(4, 6, device=place.device, requires_grad=f is not beside_ffts)  # polar's gradient takes `sgn`
    args = complexes(place, 4, 6, grad=True), complexes(place, 6, grad=True), x
    assert_as_eager(place.compile(f, fullgraph=True), f, *args)
    if place.name == "cpu":
        calls = ingot.explain(f, *(arg.detach() for arg in args)).library_calls
        assert [call for call in calls if "fft" not in call] == []


def test_symbolic_sizes(place):
    compiled, table = place.compile(llama, fullgraph=True, dynamic=True), turns(20, 12).to(place.device)
    for length in (5, 7):
        assert_as_eager(compiled, llama, torch.randn(2, length, 3, 12, device=place.device, requires_grad=True), table)


def test_infinities_and_nans_are_eagers(place):
    def f(z, w):
        x = w.real
        return z * w, z + w, z - w, z / w, z * x, x - z, z * 2, z / 3, z.abs(), torch.polar(z.imag, x)

    numbers = [0.0, -1.5, 2.0, math.inf, -math.inf, math.nan]
    grid = torch.tensor(list(itertools.product(numbers, repeat=4)), device=place.device)
    z, w = torch.view_as_complex(grid.view(-1, 2, 2)).T.contiguous()
    for ours, eagers in zip(place.compile(f, fullgraph=True)(z, w), f(z, w), strict=True):
        torch.testing.assert_close(ours.view(torch.float32), eagers.view(torch.float32), equal_nan=True)


def test_a_product_is_read_before_its_factor_is_overwritten(place):
    def f(z, w):
        before = (z * w).T
        z.add_(w)
        return before * 2j, z * w

    assert_as_eager(place.compile(f, fullgraph=True), f, complexes(place, 3, 5), complexes(place, 5))


def test_a_conjugated_input_and_an_output_that_is_then_overwritten(place):
    z, w = complexes(place, 5, grad=True), complexes(place, 5)
    gradients = [
        torch.autograd.grad(f(z, w.conj()).mul_(2j).real.sum(), z) for f in (place.compile(torch.mul), torch.mul)
    ]
    torch.testing.assert_close(*gradients)
