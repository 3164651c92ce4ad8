"""Replays a program as a CUDA graph, which takes one launch from the host instead of hundreds.

A graph has its addresses built in. An argument that keeps its address from call to call, as a weight does, is used
where it lies, and any other is copied into a buffer first. Results are copied out, so a later call never touches them.
Nothing in a graph's memory therefore outlives a replay, and all the graphs of one stream share one pool.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from ingot.ir.graph import Argument, Call
from ingot.ir.memory import ALIGNED
from ingot.ir.plan import Launch, Plan, owner
from ingot.ir.plan import Tensor as Allocation
from ingot.machines.costs.gpu import GpuRates
from ingot.runtime import host
from ingot.runtime.footprint import Footprint, WatchedRun, measured

Run = Callable[[list[Any]], list[Any]]

# Each capture stalls the caller and holds memory, so they are rationed.
MOST_SHAPES = 16  # that get a graph; further ones run launch by launch
MOST_CAPTURES = 4  # for one shape, as more of its arguments prove to move
ROOM_SHARE = 1 / 16  # of the process's memory, that the graphs of training may add to it
LEAST_ROOM = 64 << 20  # bytes that they may always add

log = logging.getLogger("ingot")
_training_graphs: "WeakKeyDictionary[Recorder, WeakKeyDictionary[_Graph, int]]" = WeakKeyDictionary()  # their bytes

# These neither wait for the device nor read on the host what it computes.
_CAPTURABLE = """
    mm addmm bmm baddbmm convolution convolution_backward embedding_dense_backward cumsum copy copy_ index_copy
    index_copy_ scatter scatter_ native_dropout rand rand_like randn randn_like randint
"""


class Recorder(Protocol):
    """Captures and replays the work of one stream."""

    lock: Any  # held from the copying in to the copying out

    def reserved_bytes(self) -> int:
        """What the process has taken of the device's memory."""

    def record(self, work: Callable[[], list[Any]], needs: int) -> tuple[Callable[[], None], list[Any]]:
        """Does none of the work, which allocates `needs` bytes. Returns what does it, and the results that it fills."""


def device_to_replay(plan: Plan) -> str | None:
    """The GPU that does all of a plan's work, if that can be captured."""
    calls = [step for step in plan.steps if isinstance(step, Call)]
    devices = {step.device for step in plan.steps if isinstance(step, Launch | Allocation)}
    if len(devices) != 1 or not (device := devices.pop()).startswith("cuda"):
        return None
    return device if all(map(_is_capturable, calls)) else None


def _is_capturable(call: Call) -> bool:
    if not call.is_library:
        return call.target is not torch.scalar_tensor  # that carries a number from the host into a kernel
    namespace, name, *_ = f"{call.origin.op if call.origin else ''}.".split(".")
    if namespace != "aten" or getattr(call.kwargs.get("device"), "type", "cuda") != "cuda":
        return False
    if name.startswith("_scaled_dot_product"):  # with dropout, its seed lies elsewhere under capture than without
        return not any(isinstance(operand, float) and operand for operand in (*call.args, call.kwargs.get("dropout_p")))
    if name in ("index_put", "index_put_"):  # accumulating checks ranges on the host, and a mask is counted there
        return not any(call.args[3:]) and not call.takes_mask and not torch.are_deterministic_algorithms_enabled()
    if name == "as_strided_scatter":  # an argument may be the base of overlapping ones, whose size nothing guards
        return not isinstance(call.args[0], Argument)
    return name in _CAPTURABLE.split()


@dataclass
class _Shape:
    """What is known of the calls whose tensors have the same sizes and strides."""

    addresses: list[int]  # at the last call that was not replayed
    footprint: Footprint
    moving: set[int] = field(default_factory=set)  # among the tensors
    captures: int = 0
    graph: "_Graph | None" = None


class Replayer:
    """The first call of a shape measures its memory. The second runs too, and is then captured for later ones.

    So nothing is captured that will be refused, and the thread that captures has set up the libraries for itself.
    """

    def __init__(
        self,
        run: Run,
        run_watched: WatchedRun,
        plan: Plan,
        device: str,
        rates: GpuRates,
        recorder: Callable[[], Recorder | None],
    ) -> None:
        """`recorder` gives the current stream's, or None if the caller is capturing a graph of its own."""
        self.run = run
        self.run_watched = run_watched
        self.device = torch.device(device)
        self.rates = rates
        self.recorder = recorder
        self.phase = plan.phase
        calls = [step for step in plan.steps if isinstance(step, Call)]
        written = [owner(call.args[0]) for call in calls if call.overwrites]  # all that can be captured write to that
        self.mutated = sorted({*plan.mutated, *(each.position for each in written if isinstance(each, Argument))})
        self.launches = sum(isinstance(step, Launch) for step in plan.steps) + sum(call.is_library for call in calls)
        sizes = [call for call in calls if call.target in (Tensor.size, Tensor.stride)]
        self.measures = [(c.target, c.args[0].position, c.args[1]) for c in sizes if isinstance(c.args[0], Argument)]
        self.shapes: dict[tuple[Any, ...], _Shape] = {}
        self.positions: tuple[list[int], list[int]] | None = None  # of the tensors, and of the other arguments

    def __call__(self, arguments: list[Any]) -> list[Any]:
        if self.positions is None:
            tensors = [at for at, argument in enumerate(arguments) if isinstance(argument, Tensor)]
            self.positions = tensors, [at for at in range(len(arguments)) if at not in tensors]
        tensors, others = self.positions
        numbers = [arguments[at] for at in others]
        if (recorder := self.recorder()) is None or not all(n is None or type(n) is int for n in numbers):
            return self.run(arguments)
        key = recorder, *numbers, *self._layouts(arguments, tensors)
        if (shape := self.shapes.get(key)) is None:
            return self._first_call(key, arguments, tensors)
        with recorder.lock:
            if shape.graph is not None and shape.graph.fits(arguments):
                return shape.graph.replay(arguments)
            if self._wants_graph(shape, recorder, arguments, tensors):
                results = self.run(list(arguments))
                self._capture(shape, recorder, arguments)
                arguments.clear()
                return results
        return self.run(arguments)

    def _layouts(self, arguments: list[Any], tensors: list[int]) -> list[Any]:
        """What PyTorch does not guard."""
        if self.phase == "backward":
            strided = (arguments[at] for at in tensors if arguments[at].layout is torch.strided)
            return [(tensor.shape, tensor.stride()) for tensor in strided]
        return [measure(arguments[at], dim) for measure, at, dim in self.measures]

    def _first_call(self, key: tuple[Any, ...], arguments: list[Any], tensors: list[int]) -> list[Any]:
        if len(self.shapes) >= MOST_SHAPES or not all(self._is_plain(arguments[at]) for at in tensors):
            return self.run(arguments)
        addresses = [arguments[at].data_ptr() for at in tensors]
        results, footprint = measured(self.run_watched, arguments)
        self.shapes.setdefault(key, _Shape(addresses, footprint))
        return results

    def _wants_graph(self, shape: _Shape, recorder: Recorder, arguments: list[Any], tensors: list[int]) -> bool:
        if shape.captures == MOST_CAPTURES or not all(self._is_plain(arguments[at]) for at in tensors):
            return False
        addresses = [arguments[at].data_ptr() for at in tensors]
        shape.moving |= {at for at, old, new in zip(tensors, shape.addresses, addresses, strict=True) if old != new}
        shape.addresses = addresses
        if any(arguments[at].data_ptr() % ALIGNED for at in shape.moving):
            return False  # the copy will be aligned, and that variant may not be compiled yet
        shape.graph = None
        copied_in = sum(_flat(arguments[at]).nbytes for at in shape.moving)
        pays = copied_in + shape.footprint.results <= self.launches * self.rates.host_launch_copy_bytes
        wanted = pays and self._has_room(recorder, copied_in + shape.footprint.peak)
        shape.captures = shape.captures + 1 if wanted else MOST_CAPTURES
        return wanted

    def _has_room(self, recorder: Recorder, needed: int) -> bool:
        """In training, the allocator lends the same memory to one phase after another, and a graph's comes on top."""
        if self.phase == "inference":
            return True
        held = sum(_training_graphs.get(recorder, {}).values())
        return held + needed <= max(LEAST_ROOM, ROOM_SHARE * (recorder.reserved_bytes() - held))

    def _capture(self, shape: _Shape, recorder: Recorder, arguments: list[Any]) -> None:
        """The same work has just run, so whatever fails here is the capture's doing, and launches still serve."""
        try:
            graph = _Graph(self.run, recorder, arguments, sorted(shape.moving), self.mutated, shape.footprint.peak)
        except RuntimeError as error:
            log.warning("A CUDA graph could not be captured, so its kernels are launched one by one: %s", error)
            shape.captures = MOST_CAPTURES
            return
        if not graph.is_whole:
            shape.captures = MOST_CAPTURES
            return
        shape.graph = graph
        if self.phase != "inference":
            held = shape.footprint.peak + sum(buffer.nbytes for buffer in graph.buffers.values())
            _training_graphs.setdefault(recorder, WeakKeyDictionary())[graph] = held

    def _is_plain(self, tensor: Tensor) -> bool:
        return tensor.device == self.device and tensor.layout is torch.strided and host.has_memory(tensor)


class _Graph:
    def __init__(
        self, run: Run, recorder: Recorder, arguments: list[Any], moving: list[int], mutated: Sequence[int], needs: int
    ) -> None:
        given = list(arguments)
        with torch.inference_mode(False), torch.no_grad():
            self.buffers = {at: torch.empty_like(_flat(arguments[at])) for at in moving}
        for at, buffer in self.buffers.items():
            given[at] = host.reinterpret(buffer, arguments[at].shape, arguments[at].stride(), 0)
        tensors = [at for at, argument in enumerate(arguments) if isinstance(argument, Tensor)]
        self.fixed = [at for at in tensors if at not in self.buffers]
        self.addresses = [arguments[at].data_ptr() for at in self.fixed]
        self.written = {at: given[at] for at in mutated if at in self.buffers}
        self.launch, results = recorder.record(lambda: run(list(given)), needs)
        self.memory: list[Tensor] = []  # each storage that results lie in, whole
        self.is_whole = True  # whether every result can be rebuilt
        self.results = [self._locate(result, given, tensors) for result in results]

    def _locate(self, result: Any, given: list[Any], tensors: list[int]) -> Callable[[list[Any], list[Tensor]], Any]:
        """How to rebuild a result from a call's arguments and the copies of `memory`, sharing memory as it does."""
        if not isinstance(result, Tensor):
            self.is_whole &= result is None or type(result) in (int, bool)
            return lambda arguments, copies: result
        if same := [at for at in tensors if given[at] is result]:
            return lambda arguments, copies: arguments[same[0]]
        layout = (result.shape, result.stride())
        storage = result.untyped_storage()
        if owners := [at for at in tensors if given[at].untyped_storage() is storage]:
            self.is_whole &= len(owners) == 1 and given[owners[0]].dtype is result.dtype
            shift = result.storage_offset() - given[owners[0]].storage_offset()
            return lambda arguments, copies: host.reinterpret(arguments[owners[0]], *layout, shift)
        at = next((at for at, flat in enumerate(self.memory) if flat.untyped_storage() is storage), len(self.memory))
        if at == len(self.memory):
            self.memory.append(result.as_strided((storage.nbytes() // result.itemsize,), (1,), 0))
        self.is_whole &= self.memory[at].dtype is result.dtype
        offset = result.storage_offset()
        return lambda arguments, copies: host.reinterpret(copies[at], *layout, offset)

    def fits(self, arguments: list[Any]) -> bool:
        stays = [arguments[at].data_ptr() for at in self.fixed] == self.addresses
        return stays and all(host.has_memory(arguments[at]) for at in self.buffers)

    def replay(self, arguments: list[Any]) -> list[Any]:
        for at, buffer in self.buffers.items():
            buffer.copy_(_flat(arguments[at]))
        self.launch()
        for at, updated in self.written.items():
            arguments[at].data.copy_(updated)
        copies = [flat.clone() for flat in self.memory]
        results = [rebuild(arguments, copies) for rebuild in self.results]
        arguments.clear()
        return results


def _flat(tensor: Tensor) -> Tensor:
    """The memory from a tensor's first element to its last."""
    return host.reinterpret(tensor, (host.span(tensor),), (1,), 0)
