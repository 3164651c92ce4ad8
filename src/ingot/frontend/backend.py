"""The entry point that `torch.compile(backend="ingot")` finds."""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch.fx import GraphModule

from ingot.compiler import compile_graph
from ingot.errors import NotBuilt
from ingot.frontend.cache.warm_start import load_or_compile
from ingot.frontend.diagnostics.warn import forget_warnings
from ingot.frontend.inductor_options import resolve_options
from ingot.frontend.other_devices import as_it_came, runs_as_it_came
from ingot.frontend.private import cache_artifacts  # noqa: F401
from ingot.frontend.private.dynamo import ends_in_a_break, guard_cudnn_precision
from ingot.frontend.private.shipping import is_ahead_of_time
from ingot.frontend.runtime_checks import guard_forward
from ingot.frontend.shipping.saving import compile_ahead
from ingot.frontend.trace import Traced, trace
from ingot.options import Options
from ingot.runtime import warming
from ingot.runtime.inputs import naming_shapes, shapes_of
from ingot.runtime.program import Program
from ingot.schedule import misses

log = logging.getLogger("ingot")


def backend(
    gm: GraphModule,
    example_inputs: Sequence[Any],
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    resolved = resolve_options(mode, options)
    if runs_as_it_came(gm, example_inputs, resolved):
        return as_it_came(gm)
    compile = partial(trace, gm, example_inputs, partial(compile_traced, options=resolved), options=resolved)
    if is_ahead_of_time():
        return compile_ahead(gm, example_inputs, resolved, compile)
    if not (resolved.late_builds or warming.observers):
        raise NotBuilt(f"No graph has been compiled for this call. {warming.REMEDY}{shapes_of(example_inputs)}")
    if resolved.convolution == "ingot":  # otherwise float32 on tensor cores is cuDNN's, which reads the setting itself
        guard_cudnn_precision()
    run = compile() if resolved.autotune else load_or_compile(gm, example_inputs, resolved, compile)
    if resolved.schedules and not ends_in_a_break(gm):
        misses.warn(resolved.schedules)
    return guard_forward(gm, example_inputs, run if resolved.late_builds else naming_shapes(run))


backend.reset = forget_warnings  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it


def compile_traced(traced: Traced, options: Options) -> Program:
    start = time.perf_counter()
    build = compile_graph
    if options.autotune:
        from ingot.tuning import tune_graph

        build = tune_graph
    program = build(traced.graph, options)
    seconds = time.perf_counter() - start
    log.info("Planned a graph (%s) in %.2f s: %d kernels", traced.phase, seconds, len(program.variants))
    for note in program.plan.notes if log.isEnabledFor(logging.DEBUG) else ():
        log.debug("%s, %s: %s", note.topic.value, " and ".join(note.subjects), note.text)
    return program
