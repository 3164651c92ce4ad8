"""Chooses which of the library's matmuls are padded, and to what sizes."""

from collections.abc import Callable

from ingot.ir.dtypes import DType
from ingot.ir.graph import Call
from ingot.ir.memory import ALIGNED
from ingot.machines import Gpu, Machine
from ingot.plan.layout.strides import contiguous_extents, extents_of, library_alignment, padded_extent
from ingot.plan.matmul.backend import MatmulBackend, MatmulBackends, fits_tensor_cores
from ingot.plan.matmul.padding import Extents, Padder, padded_shapes

LEAST_GAIN = 1.1
# How many times slower the library is, by the bytes that one of its accesses can move.
# Hopper falls further, since unaligned products also lose its own instructions.
HOPPER_SLOWDOWN = {2: 7.0, 4: 3.0, 8: 2.0}
SLOWDOWN = {2: 3.0, 4: 1.7, 8: 1.3}
MEMORY_SLOWDOWN = {2: 2.0, 4: 1.3, 8: 1.1}
OLDER_BALANCE = 0.7  # FLOPs for each byte of memory traffic before Hopper, as a share of Hopper's


class PadRule:
    def __init__(self, padder: Padder, machine_of: Callable[[str], Machine]) -> None:
        self.padder, self.machine_of = padder, machine_of
        self.results, self.sizes = padder.results, padder.sizes

    def forced(self, ways: MatmulBackends, reduced: set[Call]) -> dict[Call, Extents]:
        """What the options pad without asking. `reduced` are the calls that will not reach tensor cores."""
        found = {}
        for call in self.results:
            if ways.options.force_shape_pad:
                found[call] = self._rounded(call, extents_of(call), is_sure=True)
            elif self._is_known_slow(call, ways.options.k_threshold_to_pad) and call not in reduced:
                found[call] = self._needed(call)
        return {call: extents for call, extents in found.items() if extents}

    def _is_known_slow(self, call: Call, k_threshold: int) -> bool:
        a, b = call.args[-2:]
        m, k, n = map(self.sizes.of, (*a.shape[-2:], b.shape[-1]))
        machine = self.machine_of(a.func.device)
        is_old = isinstance(machine, Gpu) and not machine.gemm.library_has_wgmma
        return is_old and a.dtype is DType.BF16 and n % 2 == 1 and k > max(m, n) and k >= k_threshold

    def worthwhile(self, ways: MatmulBackends) -> dict[Call, Extents]:
        """What the cost rule pads among the library's calls. Nothing may need to grow, if an aligned copy is enough."""
        return {
            call: self._needed(call)
            for call in self.results
            if ways.of(call) is not MatmulBackend.UNPADDED and (gain := self.gain(call)) is not None
            if ways.of(call) is MatmulBackend.PADDED or gain >= LEAST_GAIN
        }

    def _needed(self, call: Call) -> Extents:
        return self._rounded(call, contiguous_extents(call), is_sure=False)

    def _rounded(self, call: Call, extents: Extents, is_sure: bool) -> Extents:
        """A symbolic extent is judged by its traced value, unless the result must be aligned at every size."""
        dtype = call.args[-1].dtype
        known = {name: n.divisor if is_sure else self.sizes.of(n) for name, n in extents.items()}
        return {name: padded_extent(n, dtype) for name, n in extents.items() if known[name] * dtype.size % ALIGNED}

    def gain(self, call: Call) -> float | None:
        """How many times as fast a library call would be with its pads. None if there is nothing to align."""
        machine, result = self.machine_of(call.args[-1].func.device), self.results[call]
        if not isinstance(machine, Gpu) or (alignment := library_alignment(call, self.sizes)) == ALIGNED:
            return None
        if not fits_tensor_cores(call):
            return None
        extents, size = self._needed(call), result.dtype.size
        rate = (
            machine.rates.tensor_flops_per_us
            * machine.sms
            * 2
            / size
            * (1 if machine.gemm.library_has_wgmma else OLDER_BALANCE)
        )

        def work(grown: Extents) -> tuple[float, float]:
            """The times of its products and of its traffic, at full speed."""
            a, b, c = map(self.sizes.elements, padded_shapes(call, grown)[-3:])
            depth = self.sizes.of(grown.get("k", call.args[-2].shape[-1]))
            return 2 * c * depth / rate, (a + b + c) * size / machine.rates.memory_bytes_per_us

        products, traffic = work({})
        slowdown = (HOPPER_SLOWDOWN if machine.gemm.library_has_wgmma else SLOWDOWN)[alignment]
        unpadded = machine.rates.launch_us + max(products * slowdown, traffic * MEMORY_SLOWDOWN[alignment])
        copying = sum(
            (machine.rates.launch_us + 2 * self.sizes.elements(shape) * size / machine.rates.memory_bytes_per_us)
            / sharers
            for shape, sharers in self.padder.copies(call, extents)
        )
        return unpadded / (machine.rates.launch_us + max(work(extents)) + copying)
