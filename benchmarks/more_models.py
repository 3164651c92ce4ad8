"""More models for `python zoo.py --import more_models --only unseen`, defined as the zoo's are.

The compiler was tuned on the `cousins` too, and never on the `unseen`.
"""

import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from zoo_models import Case, bf16, causal_lm, classifier, from_timm, hidden, loss, member, padded, quiet, regression

cousin, unseen = member("cousins"), member("unseen")


def widths(hidden_size, heads, inner, layers, **more):
    names = "hidden_size", "num_attention_heads", "intermediate_size", "num_hidden_layers"
    return dict(zip(names, (hidden_size, heads, inner, layers), strict=True)) | more


def translator(config, batch, length, target):
    inputs = padded(batch, length) | {"labels": torch.randint(5, 30000, (batch, target))}
    return Case(hf.AutoModelForSeq2SeqLM.from_config(quiet(config)), loss, inputs)


def speech(model, batch, samples):
    inputs = {"input_values": torch.randn(batch, samples)}
    return Case(model.to(bf16), hidden, {name: x.to(bf16) for name, x in inputs.items()}, training=False)


@cousin
def neox_train():
    return causal_lm(hf.GPTNeoXConfig(**widths(1024, 16, 4096, 4, vocab_size=50304)), 8, 1024)


@cousin
def phi3_train():
    return causal_lm(hf.Phi3Config(**widths(3072, 32, 8192, 2)), 2, 2048)


@cousin
def gemma3_train():
    sizes = widths(1152, 4, 6912, 6, num_key_value_heads=1, sliding_window=512, vocab_size=64000)
    return causal_lm(hf.Gemma3TextConfig(**sizes), 2, 2048)


@cousin
def albert_train():
    return classifier(hf.AlbertConfig(**widths(768, 12, 3072, 4)), 64, 256)


@cousin
def bart_train():
    return translator(hf.BartConfig(encoder_layers=2, decoder_layers=2), 16, 512, 128)


@cousin
def clip_train():
    config = hf.CLIPConfig(text_config={"num_hidden_layers": 3}, vision_config={"num_hidden_layers": 3})
    inputs = padded(256, 77) | {"pixel_values": torch.randn(256, 3, 224, 224)}
    return Case(hf.CLIPModel(quiet(config)), lambda model, **inputs: model(**inputs, return_loss=True).loss, inputs)


@cousin
def wav2vec2_infer():
    return speech(hf.Wav2Vec2Model(quiet(hf.Wav2Vec2Config(num_hidden_layers=4))), 16, 160000)


@cousin
def segformer_train():
    model = hf.SegformerForSemanticSegmentation(quiet(hf.SegformerConfig(num_labels=19, depths=[1, 1, 1, 1])))
    return Case(
        model, loss, {"pixel_values": torch.randn(16, 3, 512, 512), "labels": torch.randint(19, (16, 512, 512))}
    )


@cousin
def regnet_train():
    return from_timm("regnety_008", 128)


@cousin
def mixer_train():
    return from_timm("mixer_s16_224", 128)


@cousin
def densenet_infer():
    return from_timm("densenet121", 128, training=False)


class UnetBlock(nn.Module):
    def __init__(self, given, width):
        super().__init__()
        self.first = nn.Sequential(nn.GroupNorm(32, given), nn.SiLU(), nn.Conv2d(given, width, 3, padding=1))
        self.second = nn.Sequential(nn.GroupNorm(32, width), nn.SiLU(), nn.Conv2d(width, width, 3, padding=1))
        self.time, self.skip = nn.Linear(256, width), nn.Conv2d(given, width, 1)

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(F.silu(time))[..., None, None])


class Unet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(4, 128, 3, padding=1), nn.Conv2d(128, 4, 3, padding=1)
        self.blocks = nn.ModuleList(UnetBlock(*pair) for pair in ((128, 128), (128, 256), (256, 256), (384, 128)))

    def forward(self, x, time):
        high = self.blocks[0](self.stem(x), time)
        low = self.blocks[2](self.blocks[1](F.avg_pool2d(high, 2), time), time)
        return self.head(self.blocks[3](torch.cat((F.interpolate(low, scale_factor=2), high), 1), time))


@cousin
def unet_train():
    return Case(Unet(), regression, {"x": torch.randn(32, 4, 64, 64), "time": torch.randn(32, 256)})


@unseen
def olmo2_train():
    return causal_lm(hf.Olmo2Config(**widths(2048, 16, 5632, 3)), 4, 1024)


@unseen
def starcoder2_train():
    return causal_lm(hf.Starcoder2Config(**widths(1536, 12, 6144, 4, num_key_value_heads=2)), 2, 2048)


@unseen
def mixtral_train():
    return causal_lm(hf.MixtralConfig(**widths(1024, 16, 2048, 2, num_key_value_heads=4)), 4, 2048)


@unseen
def electra_train():
    return classifier(hf.ElectraConfig(num_hidden_layers=6), 128, 256)


@unseen
def mt5_train():
    return translator(hf.MT5Config(num_layers=3, num_decoder_layers=3, vocab_size=64000), 32, 384, 128)


@unseen
def dinov2_infer():
    model = hf.Dinov2Model(quiet(hf.Dinov2Config(num_hidden_layers=6))).to(bf16)
    return Case(model, hidden, {"pixel_values": torch.randn(128, 3, 224, 224, dtype=bf16)}, training=False)


@unseen
def wavlm_infer():
    return speech(hf.WavLMModel(quiet(hf.WavLMConfig(num_hidden_layers=4))), 8, 240000)


@unseen
def beit_train():
    return from_timm("beit_base_patch16_224", 64, depth=4)


@unseen
def resnext_train():
    return from_timm("resnext26ts", 64, size=256)


@unseen
def ghostnet_infer():
    return from_timm("ghostnet_100", 256, training=False)
