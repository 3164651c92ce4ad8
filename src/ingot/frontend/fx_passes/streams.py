"""Keeps a program right that puts some of its work on other streams.

Dynamo only notes the stream on each op. A program runs on the caller's stream all the same, so the others are joined
with that one wherever the user's code or another stream could tell: at the start, at the end, and around each event.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from ingot.frontend import private
from ingot.frontend.analysis.nodes import Runner


def join_streams(module: fx.GraphModule) -> Callable[[Runner], Runner]:
    """Edits a graph of ATen ops, and returns what must wrap its program."""
    numbers = sorted({number for node in module.graph.nodes if (number := private.stream_number(node)) is not None})
    if not numbers:
        return lambda run: run

    def joined(work: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            streams = list(map(private.numbered_stream, numbers))
            _join(streams)
            results = work(*args, **kwargs)
            _join(streams)
            _keep_for(streams, results)
            return results

        call.__name__ = getattr(work, "__name__", "call")
        call.overwrites = True  # type: ignore[attr-defined]
        return call

    for node in module.graph.nodes:
        if private.synchronises(node.target):
            node.target = joined(node.target)
    module.recompile()
    return joined


def _join(streams: list[torch.Stream]) -> None:
    for stream in streams:
        if (current := torch.accelerator.current_stream(stream.device)).stream_id != stream.stream_id:
            stream.wait_stream(current)  # first, since a capture can wait only for a stream that it has forked
            current.wait_stream(stream)


def _keep_for(streams: list[torch.Stream], results: Any) -> None:
    """The user takes a result to be another stream's, so the allocator must not reuse it before that one is done."""
    for result in private.flatten(results)[0]:
        for stream in streams:
            if isinstance(result, torch.Tensor) and result.device == stream.device:
                result.record_stream(stream)
