"""Ordinary training of well-known models. All are healthy. The fine-tuned ones download their weights."""

from functools import cache
from pydoc_data.topics import topics

import timm
import torch
import torch.nn.functional as F
import transformers
from torch.optim import SGD, AdamW
from torch.optim.lr_scheduler import LambdaLR

from .runs import Suite, digits, fit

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


def _photos(step):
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
    name = "distilbert/distilbert-base-uncased"
    model = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    return _fine_tune(model, lambda step: _passages(name), 5e-5)


@healthy
def resnet18_adamw():
    return _fine_tune(timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10), _photos, 1e-3)


@healthy
def resnet18_sgd():
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=10)
    return fit(model, SGD(model.parameters(), 0.01, momentum=0.9), _photos, steps=STEPS)


@healthy
def resnet50_adamw():
    return _fine_tune(timm.create_model("resnet50.a1_in1k", pretrained=True, num_classes=10), _photos, 3e-4)


@healthy
def resnet50_from_scratch():
    return _fine_tune(timm.create_model("resnet50", num_classes=10, zero_init_last=False), _photos, 1e-3)


@healthy
def mobilenet_from_scratch():
    return _fine_tune(timm.create_model("mobilenetv3_small_100", num_classes=10), _photos, 1e-3)


@healthy
def vit_from_scratch():
    return _fine_tune(timm.create_model("vit_tiny_patch16_224", num_classes=10, img_size=64), _photos, 3e-4)
