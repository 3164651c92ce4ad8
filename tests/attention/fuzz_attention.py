"""Compiles seeded random attention for GPUs: any spelling, mask and term, at any sizes.

python fuzz_attention.py --seeds 0:1000 [--workers N] [--record FILE]      real sizes: planned and lowered
python fuzz_attention.py --seeds 0:200 --small                             run in the simulator
python fuzz_attention.py --seeds 0:200 --device cuda                       real sizes, run on a card
"""

import argparse
import random
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torch
from attention_cases import LEAVE_EMPTY_ROWS, MASKS, Case, errors

from ingot.compiler import compile_graph
from ingot.frontend.trace import trace
from ingot.options import Options

sys.path.insert(0, str(Path(__file__).parents[1] / "cases"))
import sweep
from fuzz_programs import seeds

MARGIN = 1.5  # over eager's error, which on a few elements is noisy


def draw(seed, small):
    rng = random.Random(seed)
    spelling = rng.choice(["sdpa", "sdpa", "sdpa_additive", "matmul", "matmul", "einsum", "flex"])
    terms = {"sdpa": ["none", "none", "alibi", "bias", "relative"], "sdpa_additive": ["none"]}
    lengths = [2, 7, 49, 64, 65, 128, 130, 200] if small else [2, 7, 49, 64, 77, 128, 197, 256, 511, 1024, 1500]
    queries, keys = sorted((rng.choice(lengths), rng.choice(lengths)))
    queries, keys = rng.choice([(keys, 0), (keys, 0), (queries, keys), (rng.choice([1, 1, 2]), keys * 3)])
    heads, group = rng.choice([(1, 1), (2, 1), (2, 2)] if small else [(1, 1), (3, 1), (12, 1), (8, 2), (14, 7), (8, 8)])
    mask = rng.choice([mask for mask in MASKS if spelling != "einsum" or mask not in LEAVE_EMPTY_ROWS])
    term = rng.choice(terms.get(spelling, ["none", "none", "soft_cap", "alibi", "bias", "relative"]))
    is_sized_by_data = mask == "holes" or term == "bias" or spelling == "flex"
    return Case(
        spelling,
        mask,
        term,
        batch=rng.choice([1, 2] if small else [1, 2, 5, 16]),
        heads=heads,
        group=group,
        queries=queries,
        keys=keys,
        width=rng.choice([64, 128, rng.randrange(8, 257, 8)]),
        value_width=rng.choice([0, 0, rng.randrange(8, 257, 8)]),
        dtype=torch.float16 if spelling in ("sdpa", "flex") and rng.random() < 0.3 else torch.bfloat16,
        by_token=rng.random() < 0.6,
        trains=rng.random() < 0.7,
        dynamic=queries > 2 and not is_sized_by_data and rng.random() < 0.2,
    )


def without_running(options):
    def build(traced):
        compile_graph(traced.graph, Options.resolve(given=options | {"cache": False})).describe()
        return partial(_empty_results, traced.module)

    return partial(trace, build=build, options=Options.resolve(given=options), report=lambda fault: fault.error)


def _empty_results(module, _):
    results = [node and node.meta["val"] for node in module.graph.output_node().args[0]]
    return [
        torch.empty_strided(_hinted(x.shape), _hinted(x.stride()), dtype=x.dtype)
        if isinstance(x, torch.Tensor)
        else x and _hinted([x])[0]
        for x in results
    ]


def _hinted(sizes):
    return [size if isinstance(size, int) else size.node.hint for size in sizes]


def check(args, name):
    case = draw(seed := int(name), args.small)
    options = {"attention": "ingot", "target": "sm_80" if seed % 4 == 3 else "sm_90a"}
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)  # or SDPA is float32 where it has no fused kernel
    torch.manual_seed(seed)
    torch.compiler.reset()
    try:
        with patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None):  # it bars the CPU
            if args.small or args.device == "cuda":
                found = errors(case, partial(torch.compile, backend="ingot", options=options), args.device)
                assert all(ours <= MARGIN * eager + 1e-6 for ours, eager in found), found
            else:
                with patch("ingot.targets.cuda.target.CudaTarget.build", lambda *_: b""):
                    case.compiled_results(partial(torch.compile, backend=without_running(options)), "cpu")
    except Exception as error:
        return sweep.failure(case, error)
    return sweep.verdict("pass")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seeds", default="0:100", type=seeds)
    parser.add_argument("--small", action="store_true")
    sweep.add_arguments(parser)
    args = parser.parse_args()
    return sweep.run(partial(check, args), [str(seed) for seed in args.seeds], args)


if __name__ == "__main__":
    sys.exit(main())
