"""Times whole models, wall clock: `python models.py --against eager inductor inductor:reduce-overhead`.

The models come from `transformers`, with random weights. `first` is the first step's time (for a fair
compile time, use compile_time.py). `off` is the
distance from the first contender's results (outputs, or all gradients), relative to their norm.
"""

import argparse
import importlib
import json
import time

import torch
import transformers as hf
from scoreboard import compiled, race

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float32


def tokens(batch, length):
    return torch.randint(30000, (batch, length) if DEVICE == "cuda" else (1, min(length, 128)))


def images(batch):
    return torch.randn(batch if DEVICE == "cuda" else 2, 3, 224, 224)


def llama():
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    layers = 16 if DEVICE == "cuda" else 1
    config = hf.LlamaConfig(
        **sizes, num_hidden_layers=layers, vocab_size=128256, tie_word_embeddings=True, use_cache=False
    )
    return hf.LlamaForCausalLM(config).to(HALF)


def gpt2_train():
    config = hf.GPT2Config(resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, use_cache=False)
    return hf.GPT2LMHeadModel(config), {"input_ids": (ids := tokens(16, 1024)), "labels": ids}


def llama_train():
    return llama(), {"input_ids": (ids := tokens(2, 2048)), "labels": ids}


def t5_train():
    config = hf.T5Config(dropout_rate=0.0, decoder_start_token_id=0, use_cache=False)
    return hf.T5ForConditionalGeneration(config), {"input_ids": tokens(32, 512), "labels": tokens(32, 114)}


def resnet_train():
    x = images(128).contiguous(memory_format=torch.channels_last)
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)).to(memory_format=torch.channels_last)
    return model, {"pixel_values": x, "labels": torch.randint(1000, (len(x),))}


def bert_infer():
    return hf.BertForMaskedLM(hf.BertConfig()).to(HALF), {"input_ids": tokens(32, 384)}


def vit_infer():
    return hf.ViTForImageClassification(hf.ViTConfig(num_labels=1000)).to(HALF), {"pixel_values": images(128).to(HALF)}


def llama_8_tokens():
    return llama(), {"input_ids": tokens(1, 8)}


MODELS = {
    f.__name__: f for f in (gpt2_train, llama_train, t5_train, resnet_train, bert_infer, vit_infer, llama_8_tokens)
}


def wait():
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def stepper(model, inputs, contender):
    training = "labels" in inputs
    mixed = DEVICE == "cuda" and model.dtype == torch.float32
    model.train(training)

    def forward():
        output = model(**inputs)
        return output.loss if training else output.logits

    run = compiled(forward, contender, fullgraph=False)

    def step():
        torch.compiler.cudagraph_mark_step_begin()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=mixed), torch.set_grad_enabled(training):
            result = run()
        return torch.autograd.grad(result, list(model.parameters())) if training else [result]

    return step


def timed(step, repeats):
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    wait()
    return (time.perf_counter() - start) / repeats


def measure(build, contenders):
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device(DEVICE):
        model, inputs = build()
    steps = {contender: stepper(model, inputs, contender) for contender in contenders}
    rows, expected = {}, None
    for contender, step in steps.items():
        rows[contender] = {"first_s": timed(step, 1), "extra_gb": float("nan")}
        timed(step, 2)
        results = torch.cat([r.float().flatten() for r in step()])
        expected = results if expected is None else expected
        rows[contender]["off"] = ((results - expected).norm() / expected.norm()).item()
        if DEVICE == "cuda":
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            step()
            rows[contender]["extra_gb"] = (
                torch.cuda.max_memory_allocated() - before
            ) / 1e9  # blind to CUDA graph pools
    for contender, seconds in race({c: lambda s=s: timed(s, 3) for c, s in steps.items()}).items():
        rows[contender]["ms"] = seconds * 1e3
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", nargs="+", default=["eager", "inductor"])
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--import", dest="modules", nargs="+", default=[], help="modules to import first")
    parser.add_argument("--json", help="append a line per model to this file")
    options = parser.parse_args()
    for module in options.modules:
        importlib.import_module(module)
    for name in options.only:
        rows = measure(MODELS[name], options.against)
        for contender, r in rows.items():
            print(
                f"{name:15}{contender:26}{r['ms']:8.2f} ms  first {r['first_s']:5.1f} s  {r['extra_gb']:5.1f} GB  off {r['off']:.0e}",
                flush=True,
            )
        if options.json:
            with open(options.json, "a") as file:
                print(json.dumps({"name": name} | rows), file=file)


if __name__ == "__main__":
    main()
