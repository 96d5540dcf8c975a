"""Awkward but ordinary models that have broken tracers and hook-based watchers.

``CASES[name]()`` returns ``(model, step)``. ``step()`` runs the forward half of one training step
and returns the scalar loss; the caller does ``backward()`` and the optimizer step.

Building seeds the global RNG, and the n-th call of ``step`` reseeds it from n, so two builds of a
case give bit-identical runs however they are interleaved. To catch a watcher that consumes random
numbers, compare ``torch.get_rng_state()`` around attaching and after each backward.

``step.example`` is ``(args, kwargs)`` for one call of the model, for tools that need a sample input.
A URL in a docstring is the public report of that cause; all code here is original. Needs torch only.
"""

import copy
import dataclasses
import functools
import io
import itertools
import warnings
from collections import OrderedDict

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

CASES = {}
D = 8


def case(build):
    """Register ``build``, which returns ``(model, loss_at(step_index), example_args[, example_kwargs])``."""

    @functools.wraps(build)
    def make():
        torch.manual_seed(0)
        model, loss_at, args, *kwargs = build()
        calls = itertools.count()

        def step():
            index = next(calls)
            torch.manual_seed(1000 + index)
            return loss_at(index)

        step.example = (args, kwargs[0] if kwargs else {})
        return model, step

    CASES[build.__name__] = make
    return make


def batch(*shape):
    return torch.randn(*(shape or (4, D)))


def tokens():
    return torch.randint(16, (4, 5))


def lin():
    return nn.Linear(D, D)


def mlp():
    return nn.Sequential(lin(), nn.Tanh(), lin())


def mse(out):
    return (out.float() - 1).square().mean()


def simple(model, draw=batch):
    return model, lambda i: mse(model(draw())), (draw(),)


class Parts(nn.Module):
    """Holds named children, so that a case only has to write ``forward``."""

    def __init__(self, **children):
        super().__init__()
        for name, child in children.items():
            setattr(self, name, child)


# ---- control -------------------------------------------------------------------------------------


@case
def plain():
    """Control: an MLP that every tool should handle."""
    return simple(mlp())


# ---- in-place work -------------------------------------------------------------------------------


@case
def inplace_relu():
    """In-place ReLU and `+=` overwrite a hooked output. https://github.com/pytorch/pytorch/issues/61519"""

    class Net(Parts):
        def forward(self, x):
            h = self.act(self.a(x))
            out = self.b(h)
            out += h
            return out

    return simple(Net(a=lin(), act=nn.ReLU(inplace=True), b=lin()))


@case
def inplace_on_view():
    """Linear on 3-D input returns a view; an in-place op on it orphans a tensor hook set there."""
    return simple(nn.Sequential(lin(), nn.ReLU(inplace=True), lin()), lambda: batch(2, 3, D))


# ---- inputs and outputs --------------------------------------------------------------------------


@case
def dict_io():
    """Nested dict in and out, with None and str leaves. https://github.com/sksq96/pytorch-summary/issues/149"""

    class Net(Parts):
        def forward(self, sample):
            h = self.a(sample["x"])
            return OrderedDict(logits=self.b(h), hidden=({"h": h},), cache=None, tag=sample["tag"])

    model = Net(a=lin(), b=lin())

    def draw():
        return {"x": batch(), "tag": "train"}

    return model, lambda i: mse(model(draw())["logits"]), (draw(),)


@dataclasses.dataclass
class Box:
    value: torch.Tensor
    note: str = ""


@case
def dataclass_io():
    """Tensors travel inside a plain dataclass, which container walkers do not open."""

    class Block(nn.Linear):
        def forward(self, box):
            return Box(super().forward(box.value).tanh())

    model = nn.Sequential(Block(D, D), Block(D, D))
    return model, lambda i: mse(model(Box(batch())).value), (Box(batch()),)


@case
def kwargs_only():
    """Modules get keyword arguments only, so hooks see no args. https://github.com/graykode/modelsummary/issues/1"""

    class Net(Parts):
        def forward(self, *, x, gain=1.0):
            return self.b(input=self.a(input=x) * gain)

    model = Net(a=lin(), b=lin())
    return model, lambda i: mse(model(x=batch(), gain=2.0)), (), {"x": batch(), "gain": 2.0}


@case
def no_tensor_input():
    """A child gets no tensor and returns its own leaf Parameter, on which hooks pile up step by step."""

    class Table(Parts):
        def forward(self):
            return self.rows

    class Net(Parts):
        def forward(self, x):
            return self.head(x + self.position())

    return simple(Net(position=Table(rows=nn.Parameter(batch(1, D))), head=lin()))


@case
def odd_outputs():
    """Children return bool, integer, empty and None values. https://github.com/sksq96/pytorch-summary/issues/185"""

    class Pick(nn.Module):
        def forward(self, h):
            return h > 100, h.argmax(-1), h[:0], None

    class Net(Parts):
        def forward(self, x):
            h = self.a(x)
            padding, index, _, _ = self.pick(h)
            return h.masked_fill(padding, 0) + self.table(index)

    return simple(Net(a=lin(), pick=Pick(), table=nn.Embedding(D, D)))


@case
def additive_mask():
    """A healthy module outputs -inf on purpose, as causal attention masks do."""

    class Causal(nn.Module):
        def forward(self, scores):
            return scores + torch.full_like(scores, float("-inf")).triu(1)

    return simple(nn.Sequential(lin(), Causal(), nn.Softmax(-1), lin()))


@case
def tensor_subclass():
    """The batch is a Tensor subclass that the model relies on. https://github.com/szagoruyko/pytorchviz/issues/65"""

    class Image(torch.Tensor):
        def centred(self):
            return self - self.mean()

    class Net(Parts):
        def forward(self, image):
            return self.body(image.centred())

    model = Net(body=mlp())

    def draw():
        return batch().as_subclass(Image)

    return model, lambda i: mse(model(draw())).as_subclass(torch.Tensor), (draw(),)


# ---- sharing and module structure ----------------------------------------------------------------


@case
def shared_module():
    """One module under several parents, called many times. https://github.com/TylerYep/torchinfo/pull/396"""
    act, layer = nn.Tanh(), lin()
    return simple(
        nn.Sequential(nn.Sequential(layer, act), nn.Sequential(lin(), act), nn.Sequential(layer, act))
    )


@case
def tied_weights():
    """Embedding and head share one Parameter. https://github.com/TylerYep/torchinfo/pull/397"""
    model = nn.Sequential(nn.Embedding(16, D), lin(), nn.Linear(D, 16, bias=False))
    model[2].weight = model[0].weight
    return model, lambda i: F.cross_entropy(model(tokens()).transpose(1, 2), tokens()), (tokens(),)


@case
def unregistered_child():
    """A layer kept in a plain list has no name in the model. https://github.com/mert-kurttutan/torchview/issues/99"""

    class Net(Parts):
        def forward(self, x):
            return self.head(nn.Tanh()(self.hidden[0](x)))

    return simple(Net(hidden=[lin().requires_grad_(False)], head=lin()))


@case
def lazy_modules():
    """Parameters have no shape until the first forward. https://github.com/TylerYep/torchinfo/issues/117"""
    return simple(nn.Sequential(nn.LazyLinear(D, bias=False), nn.LazyBatchNorm1d(), nn.LazyLinear(2)))


@case
def parametrized():
    """weight_norm and spectral_norm add children that output weights; a train-mode read moves state."""
    return simple(
        nn.Sequential(parametrizations.weight_norm(lin()), nn.Tanh(), parametrizations.spectral_norm(lin()))
    )


@case
def raising_property():
    """A property raises when read, like LightningModule.trainer. https://github.com/Lightning-AI/pytorch-lightning/issues/17517"""

    class Net(nn.Sequential):
        @property
        def trainer(self):
            raise RuntimeError("not attached to a Trainer")

    return simple(Net(lin(), nn.Tanh(), lin()))


# ---- sequences and attention ---------------------------------------------------------------------


@case
def packed_lstm():
    """LSTM returns (PackedSequence, (h, c)). https://github.com/sksq96/pytorch-summary/issues/143"""

    class Net(Parts):
        def forward(self, x, lengths):
            packed = rnn.pack_padded_sequence(self.embed(x), lengths, batch_first=True, enforce_sorted=False)
            return self.head(rnn.pad_packed_sequence(self.lstm(packed)[0], batch_first=True)[0])

    model = Net(embed=nn.Embedding(16, D), lstm=nn.LSTM(D, D, batch_first=True), head=lin())
    lengths = torch.tensor([3, 5, 2, 4])
    return model, lambda i: mse(model(tokens(), lengths)), (tokens(), lengths)


@case
def long_unroll():
    """A cell unrolled 300+ times, longer each step: deeper than recursive graph walks can go."""

    class Net(Parts):
        def forward(self, xs):
            h = None
            for x in xs:
                h = self.cell(x, h)
            return h

    model = Net(cell=nn.RNNCell(D, D))
    return model, lambda i: mse(model(batch(300 + i % 4, 2, D))), (batch(300, 2, D),)


@case
def multihead_attention():
    """MHA returns (out, None) and uses out_proj without calling it. https://github.com/pytorch/pytorch/issues/78109"""

    class Net(Parts):
        def forward(self, x):
            h = self.a(x)
            return self.attention(h, h, h, need_weights=False)[0]

    return simple(
        Net(a=lin(), attention=nn.MultiheadAttention(D, 2, batch_first=True)), lambda: batch(2, 5, D)
    )


@case
def encoder_fast_path():
    """A frozen eval encoder with a padding mask passes nested tensors. https://github.com/pytorch/pytorch/issues/128413"""

    class Net(Parts):
        def forward(self, x):
            padding = torch.arange(5) >= torch.tensor([[5], [3]])
            self.encoder.eval()
            with torch.no_grad(), warnings.catch_warnings():
                warnings.simplefilter("ignore")  # nested tensors announce their prototype status
                h = self.encoder(x, src_key_padding_mask=padding)
            return self.head(h)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(D, 2, 16, batch_first=True), 2)
    return simple(Net(encoder=encoder.requires_grad_(False).eval(), head=lin()), lambda: batch(2, 5, D))


# ---- control flow --------------------------------------------------------------------------------


@case
def data_dependent_branch():
    """The data chooses which child runs, and it alternates between steps."""

    class Net(Parts):
        def forward(self, x):
            return self.head(self.up(x) if x.mean().item() > 0 else self.down(x))

    model = Net(up=lin(), down=lin(), head=lin())
    return model, lambda i: mse(model(batch() + (2 if i % 2 else -2))), (batch() + 2,)


@case
def mixture_of_experts():
    """Top-1 routing: experts get a varying number of rows, often none."""

    class Net(Parts):
        def forward(self, x):
            weight, choice = self.router(x).softmax(-1).max(-1)
            out = torch.zeros_like(x)
            for k, expert in enumerate(self.experts):
                rows = (choice == k).nonzero()[:, 0]
                out.index_add_(0, rows, expert(x[rows]) * weight[rows, None])
            return out

    return simple(Net(router=nn.Linear(D, 6), experts=nn.ModuleList(lin() for _ in range(6))))


@case
def root_never_called():
    """A Lightning-style training_step calls children; the root has no forward. https://github.com/wandb/wandb/issues/4261"""

    class Net(Parts):
        def training_step(self, x):
            return F.mse_loss(self.decoder(self.encoder(x)), x)

    model = Net(encoder=mlp(), decoder=mlp())
    return model, lambda i: model.training_step(batch()), (batch(),)


@case
def forward_called_directly():
    """`model.forward(x)` skips the root's hooks. https://github.com/kitzeslab/opensoundscape/pull/675"""
    model = mlp()
    return model, lambda i: mse(model.forward(batch())), (batch(),)


@case
def accumulation():
    """Two micro-batches are back-propagated inside the step, the third by the caller. https://github.com/wandb/wandb/issues/10100"""
    model = mlp()

    def loss_at(i):
        for _ in range(2):
            (mse(model(batch())) / 3).backward()
        return mse(model(batch())) / 3

    return model, loss_at, (batch(),)


@case
def validation_between():
    """Validation on 1000x larger inputs, under no_grad and inference_mode, surrounds the training forward."""
    model = mlp()

    def validate(mode):
        model.eval()
        with mode():
            model(batch() * 1000)
        model.train()

    def loss_at(i):
        validate(torch.no_grad)
        loss = mse(model(batch()))
        validate(torch.inference_mode)
        return loss

    return model, loss_at, (batch(),)


# ---- autograd ------------------------------------------------------------------------------------


def checkpointed(reentrant):
    class Net(Parts):
        def forward(self, x):
            h = self.stem(x)
            for _ in range(2):
                h = checkpoint(self.block, h, use_reentrant=reentrant)
            return self.head(h)

    return simple(Net(stem=lin(), block=nn.Sequential(lin(), nn.Dropout(0.2), nn.Tanh(), lin()), head=lin()))


@case
def checkpoint_reentrant():
    """Forward runs without grad, again in backward, and weight hooks fire twice. https://github.com/pytorch/pytorch/issues/81296"""
    return checkpointed(True)


@case
def checkpoint_nonreentrant():
    """Forward hooks fire again in backward, and the recomputation is cut short by an exception."""
    return checkpointed(False)


@case
def gradient_penalty():
    """autograd.grad(create_graph=True) fires tensor hooks before the real backward. https://github.com/pytorch/pytorch/issues/131753"""
    model = mlp()

    def loss_at(i):
        x = batch().requires_grad_()
        score = model(x)
        (slope,) = torch.autograd.grad(score.sum(), x, create_graph=True)
        return mse(score) + mse(slope.norm(dim=1))

    return model, loss_at, (batch(),)


@case
def func_vmap_grad():
    """Hooks see batched functorch wrappers, on which .item() is illegal."""
    model = mlp()

    def loss_at(i):
        x = batch()
        weights = {name: p.detach() for name, p in model.named_parameters()}

        def one(w, row):
            return mse(torch.func.functional_call(model, w, (row,)))

        per_sample = torch.func.vmap(torch.func.grad(one), in_dims=(None, 0))(weights, x)
        return mse(torch.func.vmap(model)(x)) / (1 + per_sample["0.weight"].norm())

    return model, loss_at, (batch(),)


@case
def custom_function():
    """A custom autograd.Function hides its data flow from tensor subclasses. https://github.com/pytorch/pytorch/issues/58212"""

    class StraightThrough(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return torch.tensor(x.tolist()).round()

        @staticmethod
        def backward(ctx, grad):
            return grad

    class Net(Parts):
        def forward(self, x):
            return self.b(StraightThrough.apply(self.a(x)))

    return simple(Net(a=lin(), b=lin()))


# ---- dtypes and layouts --------------------------------------------------------------------------


@case
def autocast_bf16():
    """Outputs are bfloat16, which histc and numpy have refused. https://github.com/wandb/wandb/issues/3332"""
    model = mlp()

    def loss_at(i):
        with torch.autocast("cpu", torch.bfloat16):
            return mse(model(batch()))

    return model, loss_at, (batch(),)


@case
def fp16_large_values():
    """Finite float16 activations near 300, whose squares overflow unless statistics are upcast."""
    model = nn.Sequential(lin(), nn.LayerNorm(D), lin())

    def loss_at(i):
        with torch.autocast("cpu", torch.float16):
            return mse(model(batch() * 500))

    return model, loss_at, (batch(),)


@case
def sparse_gradients():
    """Embedding(sparse=True) has a sparse COO gradient (train it with SGD)."""
    return simple(nn.Sequential(nn.Embedding(16, D, sparse=True), lin()), tokens)


@case
def complex_tensors():
    """Weights, outputs and gradients are complex. https://github.com/wandb/wandb/issues/4382"""
    model = nn.Sequential(nn.Linear(D, D, dtype=torch.cfloat), nn.Linear(D, D, dtype=torch.cfloat))

    def draw():
        return torch.fft.fft(batch())

    return model, lambda i: mse(model(draw()).abs()), (draw(),)


# ---- state that a watcher must leave alone -------------------------------------------------------


@case
def batchnorm_dropout():
    """An extra pass or random sampling moves running stats and the RNG. https://github.com/TylerYep/torchinfo/issues/203"""
    return simple(nn.Sequential(lin(), nn.Dropout(0.3), nn.BatchNorm1d(D), nn.Dropout(0.3), lin()))


@case
def frozen_batchnorm():
    """One child is in eval mode inside a training model; eval()/train() undoes it. https://github.com/TylerYep/torchinfo/issues/331"""
    model = nn.Sequential(lin(), nn.BatchNorm1d(D), lin())
    model[1].eval()
    return simple(model)


@case
def deepcopy_teacher():
    """A deep copy (EMA teacher) inherits the hooks and runs on 1000x larger inputs."""
    model = mlp()

    def loss_at(i):
        out = model(batch())
        with torch.no_grad():
            target = copy.deepcopy(model)(batch() * 1000)
        return F.mse_loss(out, target)

    return model, loss_at, (batch(),)


@case
def pickled_whole():
    """torch.save(model) pickles whatever is attached to it. https://github.com/wandb/wandb/issues/5573"""
    model = mlp()

    def loss_at(i):
        torch.save(model, io.BytesIO())
        return mse(model(batch()))

    return model, loss_at, (batch(),)


# ---- compilers -----------------------------------------------------------------------------------


@case
def scripted_child():
    """A TorchScript child refuses forward hooks. https://github.com/wandb/wandb/issues/580"""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated, and still shipped in models
        return simple(nn.Sequential(lin(), torch.jit.script(mlp()), lin()))


@case
def compiled_fullgraph():
    """Any graph break in a hook is fatal; the first step pays for compiling. https://github.com/wandb/wandb/issues/10221"""
    torch.compiler.reset()
    model = mlp()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    return model, lambda i: mse(compiled(batch())), (batch(),)


def train(model, step, steps=3):
    """Train with plain SGD and return the losses."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = step()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    for name, make in CASES.items():
        model, step = make()
        losses = train(model, step)
        assert torch.tensor(losses).isfinite().all(), name
        assert any(p.grad is not None for p in model.parameters()), name
        assert losses == train(*make()), f"{name} is not repeatable"
    print(len(CASES), "cases train and repeat exactly")
