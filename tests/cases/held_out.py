"""Labelled runs on which no threshold or rule is tuned. Written before the rules were first scored.

The labels are model-labelled by construction. Once a run here has led to a change, move it to another set.
"""

from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import SGD, Adam, Adamax, AdamW, NAdam, RAdam
from torch.optim.lr_scheduler import LambdaLR, MultiStepLR

from .nets import (
    Encoder,
    Scale,
    as_images,
    changed,
    convnet,
    descend,
    regress,
    residual_mlp,
    resnet,
    set_rate,
)
from .runs import (
    DIVERGED,
    Apply,
    Recurrent,
    Residual,
    Suite,
    adam,
    chars,
    digits,
    fit,
    images,
    mlp,
    normal,
    pixels,
    seq,
    sgd,
    transformer,
    xent,
)

SUITE = Suite()
healthy, faulty = SUITE.healthy, SUITE.faulty
STARVED = "collapse no_gradient not_updating vanishing_gradient"


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.enter, self.down = nn.Conv2d(1, 12, 3, padding=1), nn.Conv2d(12, 24, 2, stride=2)
        self.middle = seq(conv=nn.Conv2d(24, 24, 3, padding=1), norm=nn.GroupNorm(4, 24), act=nn.ReLU())
        self.up, self.leave = nn.ConvTranspose2d(24, 12, 2, stride=2), nn.Conv2d(24, 1, 1)

    def forward(self, x):
        skip = self.enter(x).relu()
        return self.leave(torch.cat([skip, self.up(self.middle(self.down(skip).relu()))], 1))


def denoising(step):
    x = images()[0]
    return x + 0.5 * torch.randn_like(x), x


class CharNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.rnn = nn.Embedding(128, 24), nn.LSTM(24, 48, batch_first=True)
        self.mix, self.head = nn.Linear(48, 48), nn.Linear(48, 128)

    def forward(self, x):
        return self.head(torch.sigmoid(self.mix(self.rnn(self.emb(x))[0])))


def signal_net():
    return seq(
        rows=nn.Unflatten(1, (2, 32)),
        a=seq(conv=nn.Conv1d(2, 20, 5), act=nn.ReLU6()),
        b=seq(conv=nn.Conv1d(20, 20, 5, stride=2), act=nn.ReLU6()),
        flat=nn.Flatten(),
        head=nn.Linear(240, 10),
    )


@faulty("nonfinite", "angle")
def acos_out_of_range(bug):
    angle = Apply(lambda x: (x if bug else 0.9 * x.tanh()).acos())
    return sgd(seq(fc=nn.Linear(64, 40), angle=angle, head=nn.Linear(40, 10)), 0.01)


@faulty("nonfinite", onset=71)
def infinite_sample(bug):
    data = changed(lambda step, x, y: (x.index_fill(1, y[:1], torch.inf) if bug and step == 71 else x, y))
    return adam(signal_net(), data=data, steps=90)


@faulty("nonfinite", "safe_log fc")
def where_hides_a_log(bug):
    safe_log = Apply(lambda x: torch.where(x > 0, (x * (x > 0) + (0 if bug else 1)).log(), x))
    return adam(seq(fc=nn.Linear(64, 40), safe_log=safe_log, head=nn.Linear(40, 10)))


@faulty("vanishing_gradient", also=STARVED)
def small_init_convnet(bug):
    return sgd(convnet(6, nn.ELU, normal(0.008 if bug else 0.12)), 0.01, data=images, steps=50)


@faulty("vanishing_gradient", also=STARVED)
def seven_sigmoids_under_nesterov(bug):
    model = mlp(7 if bug else 1, nn.Sigmoid, width=40)
    return fit(model, SGD(model.parameters(), 0.2, momentum=0.9, nesterov=True))


@faulty("exploding_gradient", "rnn", also="saturation")
def chaotic_stacked_rnn(bug):
    model = Recurrent(nn.RNN(4, 96, num_layers=2, batch_first=True))
    for weight in (model.rnn.weight_hh_l0, model.rnn.weight_hh_l1):
        nn.init.normal_(weight, std=0.6 if bug else 0.08)
    return adam(model, 1e-3, steps=50)


@faulty("exploding_gradient", also=DIVERGED)
def plain_batchnorm_convnet(bug):
    block = nn.Sequential if bug else Residual
    blocks = [block(nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 6, 1)) for _ in range(36)]
    model = nn.Sequential(nn.Conv2d(1, 6, 3), *blocks, nn.Flatten(), nn.Linear(216, 10))
    return adam(model, data=images, steps=30)


@faulty("exploding_activation", also=DIVERGED)
def gain_of_three(bug):
    init = partial(nn.init.xavier_normal_, gain=3 if bug else 1.2)
    return adam(mlp(9, nn.SiLU, width=48, init=init), 1e-3)


@faulty("exploding_activation", "blocks head", also=DIVERGED)
def transformer_without_norms(bug):
    model = transformer()
    for block in model.blocks if bug else ():
        block.attn[0] = block.mlp[0] = model.norm = nn.Identity()
        nn.init.normal_(block.mlp[1].weight, std=0.7)
        nn.init.normal_(block.mlp[3].weight, std=0.7)
    return adam(model, 1e-3, data=chars, steps=50)


@faulty("dead_units", "middle", also=STARVED)
def dead_unet_middle(bug):
    model = UNet()
    model.middle.norm.bias.data[3:] -= 9 if bug else 0
    return adam(model, data=denoising, loss_fn=F.mse_loss, steps=50)


@faulty("dead_units", "b", also=STARVED)
def dead_relu6(bug):
    model = signal_net()
    model.b.conv.bias.data -= 5 if bug else 0
    return sgd(model)


@faulty("saturation", "mix", also=STARVED)
def saturated_functional_sigmoid(bug):
    model = CharNet()
    model.mix.bias.data += torch.randn(48).sign() * (12 if bug else 0)
    return adam(model, 1e-2, data=chars, steps=50)


@faulty("saturation", "conv1 act1 conv2 act2", also=DIVERGED)
def saturated_hardtanh(bug):
    model = convnet(3, nn.Hardtanh)
    model.conv1.weight.data *= 40 if bug else 1
    return adam(model, data=images, steps=50)


@faulty("no_gradient", "down middle up")
def branch_overwritten(bug):
    model = UNet()
    if bug:
        model.up.register_forward_hook(lambda module, args, out: out.data)
    return adam(model, data=denoising, loss_fn=F.mse_loss, steps=50)


@faulty("no_gradient", "layers.2")
def loop_stops_one_short(bug):
    model = Encoder(3)
    model.layers.forward = nn.Sequential(*model.layers[: 2 if bug else 3]).forward
    return adam(model, steps=50)


@faulty("not_updating", "emb")
def embedding_resized_after_optimizer(bug):
    model = CharNet()
    opt = AdamW(model.parameters(), 1e-2)
    if bug:
        model.emb = nn.Embedding(130, 24)
    return fit(model, opt, chars, steps=50)


@faulty("not_updating", onset=25)
def schedule_ends_early(bug):
    model = signal_net()
    opt = NAdam(model.parameters(), 1e-3)
    schedule = LambdaLR(opt, lambda step: max(0, 1 - step / (25 if bug else 120)))
    return fit(model, opt, steps=120, after=lambda step: schedule.step())


@faulty("not_updating")
def bf16_sgd_rounds_away(bug):
    dtype = torch.bfloat16 if bug else torch.float32
    model = mlp(3, init=nn.init.kaiming_normal_).to(dtype)
    return fit(model, SGD(model.parameters(), 2e-3), changed(lambda step, x, y: (x.to(dtype), y)))


@faulty("update_too_large", also=DIVERGED)
def adamax_too_fast(bug):
    model = CharNet()
    return fit(model, Adamax(model.parameters(), 2.0 if bug else 1e-2), chars, steps=50)


@faulty("update_too_large", also=DIVERGED + " nonfinite")
def summed_loss_under_sgd(bug):
    loss = partial(F.cross_entropy, reduction="sum" if bug else "mean")
    return sgd(mlp(3, nn.Tanh), 0.1, data=partial(digits, n=256), loss_fn=loss)


@faulty("update_too_large", onset=100, also=DIVERGED)
def rate_misread_on_resume(bug):
    model = signal_net()
    opt = AdamW(model.parameters(), 1e-3)
    return fit(model, opt, steps=150, after=lambda step: set_rate(opt, 0.5 if bug and step >= 99 else 1e-3))


@faulty("stale_gradients", also=DIVERGED)
def zero_grad_once_per_epoch(bug):
    model = UNet()
    opt = RAdam(model.parameters(), 1e-2)

    def clear(step):
        if not bug or step % 25 == 24:
            opt.zero_grad()

    return fit(model, opt, denoising, F.mse_loss, steps=60, zero=False, after=clear)


@faulty("stale_gradients", also=DIVERGED)
def clipping_hides_missing_zero_grad(bug):
    return adam(Encoder(), zero=not bug, clip=0.5, steps=50)


@faulty("collapse", "centre", also=STARVED)
def mean_over_the_batch(bug):
    centre = Apply(lambda x: x.mean(0, keepdim=True).expand_as(x) if bug else x - x.mean(0))
    return adam(seq(body=mlp(1, out=24), centre=centre, head=nn.Linear(24, 10)))


@faulty("collapse", also=STARVED + " dead_units")
def targets_shuffled_apart(bug):
    data = changed(lambda step, x, y: (x, 20.0 + (y[torch.randperm(64)] if bug else y) / 3))
    model = mlp(2, nn.Tanh, out=1)
    nn.init.constant_(model.head.bias, 21)
    return adam(model, 1e-2, data=data, loss_fn=lambda out, y: F.l1_loss(out[:, 0], y), steps=250)


@faulty("spike", onset=83, also=DIVERGED + " input_scale")
def one_batch_in_other_units(bug):
    data = changed(lambda step, x, y: (x * (25 if bug and step == 83 else 1), y))
    return adam(signal_net(), data=data, steps=100)


@faulty("spike", onset=41, also=DIVERGED)
def sentinel_in_the_targets(bug):
    def data(step):
        x, y = denoising(step)
        y[0, 0, 0, 0] = -9999 if bug and step == 41 else 0
        return x, y

    return adam(UNet(), data=data, loss_fn=F.mse_loss, steps=60)


@faulty("input_scale", also=DIVERGED)
def kelvin(bug):
    return adam(signal_net(), data=changed(lambda step, x, y: (x + (273 if bug else 0), y)))


@faulty("input_scale", also=DIVERGED)
def sixteen_bit_images(bug):
    data = as_images(lambda step, x, y: (x * (1e4 if bug else 1), y))
    return adam(convnet(2, nn.GELU), data=data, steps=50)


@healthy
def rezero():
    return sgd(residual_mlp(8, partial(Scale, 1, 0.0)), 0.02, steps=60)


@healthy
def squeeze_and_excite():
    class Gate(nn.Sequential):
        def forward(self, x):
            return x * super().forward(x.mean((2, 3)))[..., None, None]

    model = resnet(2, 16)
    for at in (2, 1):
        model.blocks.insert(at, Gate(nn.Linear(16, 4), nn.ReLU(), nn.Linear(4, 16), nn.Sigmoid()))
    return adam(model, 1e-2, data=images)


@healthy
def prompt_tuning():
    model = Encoder(norm_first=True)
    adam(model, steps=30)[1]()
    model.requires_grad_(False).cls.requires_grad_()
    return adam(model, 0.1, steps=50)


@healthy
def sine_network():
    model = mlp(
        3, lambda: Apply(lambda x: (30 * x).sin()), out=1, init=partial(nn.init.uniform_, a=-0.01, b=0.01)
    )
    return adam(model, 1e-4, loss_fn=regress)


@healthy
def policy_gradient():
    model = mlp(2, nn.Tanh, init=partial(nn.init.orthogonal_, gain=1.41))
    nn.init.orthogonal_(model.head.weight, gain=0.01)

    def loss(out, y):
        policy = torch.distributions.Categorical(logits=out)
        reward = ((action := policy.sample()) == y).float()
        return -(policy.log_prob(action) * (reward - reward.mean())).mean()

    return adam(model, loss_fn=loss, steps=250)


@healthy
def step_decay_with_heavy_weight_decay():
    model = resnet(2)
    opt = SGD(model.parameters(), 0.1, momentum=0.9, weight_decay=5e-3)
    schedule = MultiStepLR(opt, [50, 80, 100])
    return fit(model, opt, images, steps=130, after=lambda step: schedule.step())


@healthy
def sparse_autoencoder():
    model = seq(encode=nn.Linear(64, 256), act=nn.ReLU(), decode=nn.Linear(256, 64))

    def loss(step):
        code = model.act(model.encode(x := pixels()[0]))
        return F.mse_loss(model.decode(code), x) + 0.03 * code.mean()

    return descend(model, Adam(model.parameters(), 3e-3), loss, 250)


@healthy
def matrix_factorisation():
    class Factors(nn.Module):
        def __init__(self):
            super().__init__()
            self.users, self.items = nn.Embedding(400, 8), nn.Embedding(300, 8)

        def forward(self, pairs):
            return (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)

    def data(step):
        pairs = torch.randint(300, (128, 2))
        return pairs, (pairs % 3 - 1.0).prod(1)

    return adam(Factors(), 0.1, data=data, loss_fn=F.mse_loss, steps=150)


@healthy
def huge_loss_under_adamw():
    model = transformer()
    return fit(model, AdamW(model.parameters(), 3e-3), chars, lambda out, y: 1e6 * xent(out, y), steps=50)


@healthy
def log_softmax_in_float64():
    model = seq(body=mlp(4, nn.SELU), out=nn.LogSoftmax(1)).double()
    return sgd(model, 0.02, data=changed(lambda step, x, y: (x.double(), y)), loss_fn=F.nll_loss, steps=400)


@healthy
def transformers_t5():
    from transformers import T5Config, T5ForConditionalGeneration

    sizes = {"d_model": 32, "d_kv": 16, "d_ff": 64, "num_layers": 1, "num_heads": 2}
    model = T5ForConditionalGeneration(T5Config(vocab_size=128, decoder_start_token_id=0, **sizes))

    def loss(step):
        x = chars()[0].contiguous()
        return model(x, labels=x, use_cache=False).loss

    return descend(model, AdamW(model.parameters(), 3e-3), loss, 40, chars()[0])
