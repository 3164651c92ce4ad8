"""How soon a saved GPT-2 answers in a new process: `python benchmarks/first_result.py [--device cuda]`.

The new process has neither NVRTC nor a cache folder. Its clock starts once the weights are loaded, before Ingot is
imported, and stops at the first result. Eager's second call, in the same process, shows how much of that is the model.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

WAYS = ("export", "aot_compile")
LONGEST = 128


class Logits(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt2 = GPT2LMHeadModel(GPT2Config())

    def forward(self, ids):
        return self.gpt2(ids, use_cache=False).logits


def call(model, ids):
    torch._check(ids.shape[1] <= LONGEST)
    return model(ids)


def save(way, dynamic, model, ids, path):
    import ingot

    if way == "export":
        sizes = [{1: torch.export.Dim.DYNAMIC(min=2, max=LONGEST)}] if dynamic else None
        compiled = ingot.compile_exported(torch.export.export(model, (ids,), dynamic_shapes=sizes))
    else:
        torch._dynamo.config.enable_aot_compile = True
        if dynamic:
            torch._dynamo.mark_dynamic(ids := ids.clone(), 1)
        portable = {"guard_filter_fn": torch.compiler.keep_portable_guards_unsafe}
        compiled = torch.compile(call, backend="ingot", fullgraph=True, options=portable).aot_compile(
            ((model, ids), {})
        )
    ingot.save(compiled, path, weights=False)


def clocks():
    return time.perf_counter(), time.thread_time()


def answer(way, model, ids, path):
    start = clocks()
    import ingot

    if way == "export":
        found = ingot.load(path, weights=model.state_dict())(ids).cpu()
    else:
        found = ingot.load(path)(model, ids).cpu()
    end = clocks()
    model(ids).cpu()
    again = clocks()
    expected = model(ids).cpu()
    eager = clocks()[0] - again[0]
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=1e-3)
    print(f"{end[0] - start[0]:.2f} s ({end[1] - start[1]:.2f} s of the main thread); an eager call {eager:.2f} s")


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--load", help="a file to time, in place of making them")
    options = parser.parse_args()
    if options.load:
        sys.modules["cuda.bindings.nvrtc"] = None
    torch.manual_seed(0)
    model = Logits().eval().to(options.device)
    ids = torch.randint(50257, (1, 16), device=options.device)
    if options.load:
        return answer(*options.ways, model, ids, options.load)
    with tempfile.TemporaryDirectory() as folder:
        for dynamic in (False, True):
            for way in options.ways:
                save(way, dynamic, model, ids, path := Path(folder, "gpt2.ingot"))
                lengths = f"2 to {LONGEST}" if dynamic else "16"
                print(f"{way}, {lengths} tokens, {path.stat().st_size / 1e6:.1f} MB: ", end="", flush=True)
                command = [sys.executable, __file__, "--device", options.device, "--ways", way, "--load", path]
                subprocess.run(command, env=os.environ | {"INGOT_CACHE_DIR": f"{folder}/absent"}, check=True)
    return None


if __name__ == "__main__":
    main()
