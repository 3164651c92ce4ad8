"""Pretrained GPT-2 continues a text on the CPU through Ingot: `python examples/gpt2_generate.py "Once upon a time"`.

It checks that the greedy tokens are eager's, and that no pointwise, norm or softmax op is left to the library.
The first run downloads the model (550 MB) from Hugging Face.
"""

import argparse
import sys
import time
from collections import Counter

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import ingot

LIBRARY_WORK = ("mm", "addmm", "bmm", "baddbmm")


def greedy(model, prompt, count):
    """`count` more tokens, with the model's cache of keys and values."""
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=count, do_sample=False, pad_token_id=0)


def compile_in_place(model):
    """`generate` calls the model itself, so it would bypass a compiled wrapper. Lengths grow, so they are symbols."""
    model.compile(backend="ingot", dynamic=True)


def library_calls(model, prompt):
    """The ATen ops that still run as they stand, in reading the prompt and in one step of decoding."""

    def two_steps(ids):
        first = model(ids, use_cache=True)
        return model(first.logits[:, -1:].argmax(-1), past_key_values=first.past_key_values).logits

    with torch.no_grad():
        return Counter(ingot.explain(two_steps, prompt).library_calls)


def unfused(calls):
    """Those that are neither a matmul nor attention."""
    return sorted(name for name in calls if "attention" not in name and not set(name.split(".")) & set(LIBRARY_WORK))


def timed(label, model, prompt, count):
    start = time.perf_counter()
    tokens = greedy(model, prompt, count)
    print(f"{label:22}{time.perf_counter() - start:6.2f} s", flush=True)
    return tokens


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The best way to learn a language is")
    parser.add_argument("--tokens", type=int, default=32, help="how many to generate")
    parser.add_argument("--model", default="openai-community/gpt2", help="a name on the hub, or a folder")
    options = parser.parse_args(arguments)
    if not options.prompt or options.tokens < 1:
        parser.error("give a prompt that is not empty, and ask for at least one token")
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    model = AutoModelForCausalLM.from_pretrained(options.model).eval()
    prompt = tokenizer(options.prompt, return_tensors="pt").input_ids

    greedy(model, prompt, 1)  # the weights are paged in before anything is timed
    expected = timed("eager", model, prompt, options.tokens)
    calls = library_calls(model, prompt)
    compile_in_place(model)
    runs = [timed(label, model, prompt, options.tokens) for label in ("Ingot, with compiling", "Ingot")]

    print(f"\n{tokenizer.decode(runs[-1][0])}\n")
    print("library calls:", ", ".join(f"{name} x{count}" for name, count in calls.items()))
    if not all(torch.equal(tokens, expected) for tokens in runs):
        return f"The tokens differ from eager's: {tokenizer.decode(expected[0])!r}"
    if unfused(calls):
        return f"These ops should have been fused: {', '.join(unfused(calls))}"
    print("The tokens are eager's, and only matmuls and attention are library calls.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
