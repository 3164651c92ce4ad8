"""Compiles and loads kernels with LLVM, in this process."""

import os
from functools import cache
from typing import Any
from uuid import uuid4

import llvmlite
import llvmlite.binding as llvm
import torch

from ingot.errors import ToolchainError
from ingot.ir.loops import Kernel
from ingot.ir.machine import Cpu
from ingot.targets.cpu import launch
from ingot.targets.cpu.isa import Isa
from ingot.targets.cpu.printer import blocks_function
from ingot.targets.target import Launcher


class CpuTarget:
    """The host by default. Code for another `isa` can always be built, and loaded if the host can run it."""

    def __init__(self, isa: Isa | None = None) -> None:
        _initialize()
        self.isa = isa or Isa.host()
        processors = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self.machine = Cpu(self.isa.vector_bytes, processors or 1)
        version = ".".join(map(str, llvm.llvm_version_info))
        self.toolchain = f"llvmlite {llvmlite.__version__}, LLVM {version}, {self.isa}"

    def source(self, kernel: Kernel) -> str:
        name = f'"kernel.{kernel.name}"'  # no C function has a dot in its name
        return f"{blocks_function(kernel, self.isa, name)}\n{launch.entry_functions(kernel, name)}"

    def build(self, source: str) -> bytes:
        return bytes(self._compile(source, "emit_object"))

    def assembly(self, source: str) -> str:
        """What `build` makes, for people."""
        return str(self._compile(source, "emit_assembly"))

    def _compile(self, source: str, emit: str) -> Any:
        # A context and a machine for each build: LLVM shares neither between threads, and a context never shrinks.
        try:
            with (
                self._target_machine() as machine,
                llvm.create_context() as context,
                llvm.parse_assembly(source, context) as module,
            ):
                module.triple, module.data_layout = self.isa.triple, str(machine.target_data)
                module.verify()
                _optimize(module, machine)
                return getattr(machine, emit)(module)
        except RuntimeError as error:
            raise ToolchainError(f"LLVM could not compile a kernel for {self.isa.triple}: {error}") from error

    def _target_machine(self) -> Any:
        target = llvm.Target.from_triple(self.isa.triple)
        return target.create_target_machine(self.isa.cpu, self.isa.features, opt=2, reloc="pic", codemodel="small")

    def load(self, kernel: Kernel, binary: bytes) -> Launcher:
        if not self.isa.runs_on(host := Isa.host()):
            raise ToolchainError(
                f"code for {self.isa.cpu} ({self.isa.triple}) cannot run on {host.cpu} ({host.triple})"
            )
        openmp = launch.openmp()
        library = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process().export_symbol(launch.ENTRY)
        for name in launch.OPENMP:  # without a runtime every launch has one thread, and calls none of these
            library.import_symbol(name, openmp[name] if openmp else 1)
        try:
            code = library.link(_linker(), uuid4().hex)
        except RuntimeError as error:
            raise ToolchainError(f"LLVM could not load the kernel {kernel.name}: {error}") from error
        return launch.launcher(
            kernel, code[launch.ENTRY], torch.get_num_threads if openmp else lambda: 1, (code, _linker())
        )


def _optimize(module: Any, machine: Any) -> None:
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def _linker() -> Any:
    # JITLink keeps an object's code and constants together, which the small code model needs.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
