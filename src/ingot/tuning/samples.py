"""Tensors of our own to run a fusion or a library call on. The user's tensors and generator are never touched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ingot.index import ZERO, Loaded, span
from ingot.ir.dtypes import DType
from ingot.ir.funcs import View
from ingot.ir.fusion import Fusion
from ingot.ir.graph import Call
from ingot.ir.memory import ALIGNED, Memory
from ingot.ir.values import Checked
from ingot.plan.sizes import Sizes
from ingot.runtime import host
from ingot.tuning.timing import Work

CHUNK = 1 << 24  # elements compared at a time, which bounds the memory that comparing takes
TOLERANCES = {
    DType.E5M2: 2**-1,
    DType.E4M3: 2**-2,
    DType.BF16: 2**-5,
    DType.F16: 2**-8,
    DType.F32: 2**-10,
    DType.F64: 2**-30,
}


def can_sample(fusion: Fusion, sizes: Sizes) -> bool:
    """Whether all sizes are known and any contents are harmless. On a card, a check that fails is fatal."""
    gathers = any(isinstance(value, Checked) or value.loaded for value in fusion.values)
    scatters = any(isinstance(leaf, Loaded) for output in fusion.outputs for leaf in output.address.leaves)
    return not gathers and not scatters and all(symbol in sizes.hints for symbol in fusion.symbols)


@contextmanager
def working_on(device: str) -> Iterator[None]:
    kind = torch.device(device).type
    current = torch.cuda.device(device) if kind == "cuda" else nullcontext()
    with current, torch.no_grad(), torch.autocast(kind, enabled=False):
        yield


def noise(count: int, dtype: DType, device: str, seed: int) -> torch.Tensor:
    """Zeros would hide a wrong kernel, and let a card run faster than real data does."""
    generator = torch.Generator(device).manual_seed(seed)
    kind = host.torch_dtype(dtype)
    if dtype.is_float:
        drawn = torch.float16 if dtype.is_float8 else kind
        return torch.randn(count, dtype=drawn, device=device, generator=generator).to(kind)
    most = 2 if dtype is DType.BOOL else 128
    return torch.randint(most, (count,), dtype=torch.uint8, device=device, generator=generator).to(kind)


class Sample:
    """The arguments of one launch. Buffers are flat, so the strides are those in the fusion's addresses."""

    def __init__(self, fusion: Fusion, sizes: Sizes, device: str) -> None:
        self.tensors = {
            buffer: noise(sizes.of(buffer.size), buffer.dtype, device, seed)
            for seed, buffer in enumerate(fusion.parameters)
            if buffer.memory is not Memory.ARGUMENT
        }
        self.arguments: list[Any] = [self.tensors[b].data_ptr() if b in self.tensors else 1 for b in fusion.parameters]
        self.arguments += map(sizes.of, fusion.symbols)
        self.written = list(dict.fromkeys(output.buffer for output in fusion.outputs))
        self.before = {buffer: self.tensors[buffer].clone() for buffer in fusion.updated}
        dtypes = {value.dtype for value in fusion.values} | {buffer.dtype for buffer in self.written}
        self.tolerance = max(TOLERANCES.get(dtype, 0.0) for dtype in dtypes)

    def work(self, launch: Callable[..., None]) -> Work:
        return partial(self._run, launch)

    def agree(self, default: Callable[..., None], rival: Callable[..., None]) -> bool:
        """Whether two launches give the same results, but for the order of their sums."""
        if any(result.is_floating_point() and result.isnan().any() for result in self._results(default)):
            for tensor in (*self.tensors.values(), *self.before.values()):
                if tensor.is_floating_point() and tensor.itemsize > 1:
                    tensor.abs_()  # the root or logarithm of a negative number would leave nothing to compare
        expected = [result.clone() for result in self._results(default)]
        pairs = zip(expected, self._results(rival), strict=True)
        return all(self._close(*parts) for a, b in pairs for parts in zip(a.split(CHUNK), b.split(CHUNK), strict=True))

    def _run(self, launch: Callable[..., None]) -> None:
        launch(*self.arguments)

    def _results(self, launch: Callable[..., None]) -> list[torch.Tensor]:
        for buffer in self.written:
            if buffer in self.before:
                self.tensors[buffer].copy_(self.before[buffer])
            else:
                self.tensors[buffer].view(torch.uint8).zero_()
        self._run(launch)
        return [self.tensors[buffer] for buffer in self.written]

    def _close(self, expected: torch.Tensor, found: torch.Tensor) -> bool:
        if not expected.is_floating_point():
            return torch.equal(expected.view(torch.uint8), found.view(torch.uint8))
        expected = expected.double()
        found = found.double()
        typical = float(expected.nan_to_num(0, 0, 0).abs().mean().nan_to_num(0, 0, 0))
        return torch.allclose(found, expected, rtol=self.tolerance, atol=self.tolerance * typical, equal_nan=True)


@dataclass(frozen=True)
class _Operand:
    dtype: DType
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int  # as far as it decides alignment
    elements: int

    @staticmethod
    def of(handle: object, view: View, sizes: Sizes) -> "_Operand":
        """A handle with no layout of its own is the whole tensor that the graph's `view` shows."""
        shape = getattr(handle, "shape", view.shape)
        strides = getattr(handle, "strides", view.strides or view.func.layout)
        offset = sizes.of(getattr(handle, "offset", ZERO)) % ALIGNED
        elements = sizes.of(span(shape, strides))
        return _Operand(view.dtype, tuple(map(sizes.of, shape)), tuple(map(sizes.of, strides)), offset, elements)

    def sample(self, device: str, seed: int) -> torch.Tensor:
        memory = noise(self.offset + self.elements, self.dtype, device, seed)
        return memory.as_strided(self.shape, self.strides, self.offset)


@dataclass(frozen=True)
class LibraryGemm:
    """A call of the library's matmul, with the layouts that a plan gives it."""

    target: Callable[..., object]
    operands: tuple[_Operand, ...]
    kwargs: tuple[tuple[str, object], ...]

    @staticmethod
    def of(step: Call, traced: Call, sizes: Sizes) -> "LibraryGemm":
        operands = tuple(_Operand.of(*pair, sizes) for pair in zip(step.args, traced.args, strict=True))
        return LibraryGemm(step.target, operands, tuple(step.kwargs.items()))

    def work(self, device: str) -> Work:
        tensors = [operand.sample(device, seed) for seed, operand in enumerate(self.operands)]
        return partial(self.target, *tensors, **dict(self.kwargs))
