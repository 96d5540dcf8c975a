"""Ordinary training of well-known models. All are healthy. The fine-tuned ones download their weights."""

from functools import cache, partial
from pydoc_data.topics import topics

import timm
import torch
import torch.nn.functional as F
import torchvision
import transformers
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR

from .nets import descend
from .runs import Suite, chars, digits, fit

SUITE = Suite()
healthy = SUITE.healthy
STEPS = 40


@cache
def _tokens(name):
    """Two topics of Python's documentation, as two classes of text."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    texts = (" ".join(topics[topic].split()) for topic in ("specialnames", "formatstrings"))
    return torch.tensor([tokenizer(text, verbose=False).input_ids[:3000] for text in texts])


def _passages(name):
    label, start = torch.randint(2, (4, 1)), torch.randint(2900, (4, 1))
    return _tokens(name)[label, start + torch.arange(25)], label[:, 0]


def photos(step):
    x, y = digits(n=8)
    return F.interpolate(x.view(-1, 1, 8, 8), 64, mode="bilinear").expand(-1, 3, -1, -1).contiguous(), y


def _fine_tune(model, data, rate):
    opt = AdamW(model.parameters(), rate)
    schedule = LambdaLR(opt, lambda step: min(step / 5, (STEPS - step) / (STEPS - 5)))
    return fit(model, opt, data, steps=STEPS, clip=1.0, after=lambda step: schedule.step())


@healthy
def distilgpt2():
    def data(step):
        tokens = _passages(name)[0]
        return tokens[:, :-1], tokens[:, 1:]

    name = "distilbert/distilgpt2"
    return _fine_tune(transformers.AutoModelForCausalLM.from_pretrained(name), data, 5e-5)


@healthy
def distilbert():
    return _text_classifier("distilbert/distilbert-base-uncased")


@healthy
def resnet18_adamw():
    return _fine_tune(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10), photos, 1e-3)


@healthy
def resnet18_sgd():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    return fit(model, SGD(model.parameters(), 0.01, momentum=0.9), photos, steps=STEPS)


@healthy
def resnet50_adamw():
    return _fine_tune(timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=10), photos, 3e-4)


def _text_classifier(name):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return _fine_tune(model, lambda step: _passages(name), 5e-5)


@healthy
def minilm():
    return _text_classifier("sentence-transformers/all-MiniLM-L6-v2")


@healthy
def t5_small():
    name = "google-t5/t5-small"
    return _with_own_loss(
        transformers.AutoModelForSeq2SeqLM.from_pretrained(name), partial(_passages, name), 3e-4
    )


@healthy
def dinov2():
    model = transformers.AutoModelForImageClassification.from_pretrained(
        "facebook/dinov2-small", num_labels=10
    )
    return _fine_tune(model, photos, 2e-5)


def _with_own_loss(model, passages, rate):
    """The model gets its labels, and returns the loss."""

    def loss(step):
        tokens = passages()[0].contiguous()
        return model(input_ids=tokens, labels=tokens).loss

    return descend(model.train(), AdamW(model.parameters(), rate), loss, STEPS)


def _from_timm(name, rate, **options):
    return _fine_tune(timm.create_model(name, num_classes=10, **options), photos, rate)


def _from_torchvision(name, rate):
    return _fine_tune(torchvision.models.get_model(name, num_classes=10), photos, rate)


def _from_config(kind, head="CausalLM", **options):
    sizes = {"vocab_size": 128, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
    tokens = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, **sizes, **tokens, **options)
    return _with_own_loss(getattr(transformers, f"AutoModelFor{head}").from_config(config), chars, 1e-3)


_GATED = {"intermediate_size": 128, "num_key_value_heads": 2}
FROM_SCRATCH = {
    "resnet50": partial(_from_timm, "resnet50", 1e-3, zero_init_last=False),
    "mobilenet_v3": partial(_from_timm, "mobilenetv3_small_100", 1e-3),
    "vit": partial(_from_timm, "vit_tiny_patch16_224", 3e-4, img_size=64),
    "convnext": partial(_from_timm, "convnext_atto", 1e-3),
    "convnext_v2": partial(_from_timm, "convnextv2_atto", 1e-3),
    "efficientnet": partial(_from_timm, "efficientnet_b0", 1e-3),
    "regnet": partial(_from_timm, "regnety_002", 1e-3),
    "cait": partial(_from_timm, "cait_xxs24_224", 3e-4, img_size=64),
    "mixer": partial(_from_timm, "mixer_s32_224", 3e-4, img_size=64),
    "poolformer": partial(_from_timm, "poolformer_s12", 3e-4),
    "mobilevit": partial(_from_timm, "mobilevit_xxs", 1e-3),
    "nfnet": partial(_from_timm, "nf_regnet_b0", 3e-4),
    "alexnet": partial(_from_torchvision, "alexnet", 1e-4),
    "densenet": partial(_from_torchvision, "densenet121", 1e-3),
    "mobilenet_v2": partial(_from_torchvision, "mobilenet_v2", 1e-3),
    "shufflenet": partial(_from_torchvision, "shufflenet_v2_x0_5", 1e-3),
    "squeezenet": partial(_from_torchvision, "squeezenet1_1", 1e-4),
    "swin": partial(_from_torchvision, "swin_t", 1e-4),
    "bert": partial(_from_config, "bert", "MaskedLM", intermediate_size=128),
    "t5": partial(_from_config, "t5", "Seq2SeqLM", d_kv=16, d_ff=128, decoder_start_token_id=0),
    "llama": partial(_from_config, "llama", **_GATED),
    "qwen3": partial(_from_config, "qwen3", head_dim=16, **_GATED),
    "gemma2": partial(_from_config, "gemma2", head_dim=16, **_GATED),
    "mixtral": partial(_from_config, "mixtral", **_GATED),
    "gpt_neox": partial(_from_config, "gpt_neox", intermediate_size=128),
    "opt": partial(_from_config, "opt", ffn_dim=128, word_embed_proj_dim=64),
    "mamba": partial(_from_config, "mamba"),
}
for _name, _build in FROM_SCRATCH.items():
    _build.__name__ = f"{_name}_from_scratch"
    healthy(_build)
