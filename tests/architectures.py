"""Small models of every kind that users bring. Each entry builds (model, input maker)."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    def __init__(self, run, **parts):
        super().__init__()
        self.run = run
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, *inputs):
        return self.run(self, *inputs)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return (x * w) ** 3

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, g):
        x, w = ctx.saved_tensors
        g = 3 * (x * w) ** 2 * g
        return g * w, (g * x).sum(0)


def floats(*shape):
    return lambda n: (torch.randn(n, *shape),)


def tokens(length=5):
    return lambda n: (torch.randint(11, (n, length)),)


def with_lengths(n):
    return torch.randn(n, 5, 4), torch.randint(1, 6, (n,))


def bare(*shape):
    return nn.Parameter(torch.randn(shape) / 2)


def chain(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))


def head(width=4):
    return nn.Linear(width, 3)


def tied():
    model = Net(
        lambda m, x: m.out(m.table(x).mean(1).tanh())[:, :3],
        table=nn.Embedding(11, 4),
        out=nn.Linear(4, 11),
    )
    model.out.weight = model.table.weight
    return model


def packed(m, x, lengths):
    sequence = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return m.head(m.cell(sequence)[1][-1])


def experts(m, x):
    route, out = x[:, 0] > 0, x.new_zeros(len(x), 4)
    for expert, mask in ((m.a, route), (m.b, ~route)):
        if mask.any():
            out = out.index_put((mask,), expert(x[mask]))
    return m.head(out.tanh())


def sorted_rows(m, x):
    order = x[:, 0].argsort()
    return m.head(m.a(x[order]).tanh()[order.argsort()])


def encoder(batch_first):
    return nn.TransformerEncoderLayer(4, 2, 8, batch_first=batch_first)


def class_token(m, x):
    x = torch.cat([m.token.expand(len(x), -1, -1), x], 1) + m.position
    return m.head(m.block(x)[:, 0])


ARCHITECTURES = {
    "mlp": lambda: (
        chain(nn.Linear(4, 6), nn.Dropout(0.5), nn.ReLU(True), nn.Linear(6, 5, bias=False)),
        floats(4),
    ),
    "conv1d": lambda: (
        chain(nn.Conv1d(2, 4, 3, padding="same", dilation=2), nn.Conv1d(4, 3, 2, 2)),
        floats(2, 9),
    ),
    "conv2d": lambda: (
        chain(
            nn.Conv2d(2, 8, (3, 2), (2, 1), (1, 2)),
            nn.ReLU(True),
            nn.Conv2d(8, 4, 2, dilation=(1, 2)),
        ),
        floats(2, 9, 7),
    ),
    "wide conv": lambda: (
        chain(nn.Conv2d(8, 32, 3, padding=1), nn.Conv2d(32, 16, 3, 3), nn.Conv2d(16, 8, 2)),
        floats(8, 6, 6),
    ),
    "conv3d": lambda: (
        chain(nn.Conv3d(2, 4, 2, padding=1, padding_mode="circular", groups=2)),
        floats(2, 3, 3, 3),
    ),
    "depthwise": lambda: (
        chain(nn.Conv2d(4, 8, 3, padding=1, groups=4, padding_mode="reflect")),
        floats(4, 4, 4),
    ),
    "transposed": lambda: (
        chain(nn.ConvTranspose2d(2, 4, 3, 2, 1, 1), nn.ConvTranspose2d(4, 2, 2, groups=2)),
        floats(2, 3, 3),
    ),
    "norms": lambda: (
        chain(
            nn.Conv2d(2, 4, 2),
            nn.BatchNorm2d(4),
            nn.ELU(inplace=True),
            nn.GroupNorm(2, 4),
            nn.Tanh(),
            nn.InstanceNorm2d(4, affine=True),
            nn.Tanh(),
            nn.LayerNorm([3, 3]),
            nn.RMSNorm(3),
            nn.PReLU(4),
        ),
        floats(2, 4, 4),
    ),
    "batch norm 1d": lambda: (
        chain(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.LayerNorm(5)),
        floats(4),
    ),
    "embedding": lambda: (chain(nn.Embedding(11, 4, padding_idx=0), nn.Linear(4, 2)), tokens()),
    "large table": lambda: (chain(nn.Embedding(300, 4, padding_idx=1, sparse=True)), tokens()),
    "by frequency": lambda: (chain(nn.Embedding(11, 4, scale_grad_by_freq=True)), tokens()),
    "embedding bag": lambda: (chain(nn.EmbeddingBag(11, 4)), tokens()),
    "attention": lambda: (chain(encoder(True)), floats(5, 4)),
    "time first": lambda: (
        Net(
            lambda m, x: m.head(m.block(x.transpose(0, 1)).mean(0)),
            block=encoder(False),
            head=head(),
        ),
        floats(5, 4),
    ),
    "cross attention": lambda: (
        Net(
            lambda m, x: m.head(m.a(x[:, :2], x, x.sin())[0].mean(1)),
            a=nn.MultiheadAttention(4, 2, batch_first=True, add_bias_kv=True),
            head=head(),
        ),
        floats(5, 4),
    ),
    "class token": lambda: (
        Net(
            class_token,
            token=bare(1, 1, 4),
            position=bare(1, 5, 4),
            block=encoder(True),
            head=head(),
        ),
        floats(4, 4),
    ),
    "positions": lambda: (
        Net(
            lambda m, x: m.head((m.a(x) + m.b(torch.arange(5))).tanh().mean(1)),
            a=nn.Embedding(11, 4),
            b=nn.Embedding(8, 4),
            head=head(),
        ),
        tokens(),
    ),
    "lstm": lambda: (
        Net(
            lambda m, x: m.head(m.cell(x)[0][:, -1]),
            cell=nn.LSTM(4, 2, 2, batch_first=True, bidirectional=True),
            head=head(),
        ),
        floats(5, 4),
    ),
    "packed gru": lambda: (
        Net(packed, cell=nn.GRU(4, 4, batch_first=True), head=head()),
        with_lengths,
    ),
    "bare": lambda: (
        Net(
            lambda m, x: (x @ m.w + m.b) * m.s.exp() / m.t + (x @ m.u)[:, None],
            w=bare(4, 3),
            b=bare(3),
            s=bare(),
            t=nn.Parameter(torch.tensor(2.0)),
            u=bare(4),
        ),
        floats(4),
    ),
    "einsum": lambda: (
        Net(
            lambda m, x: m.head(torch.einsum("bi,ij->bj", x, m.w) + (m.v @ x.T).T),
            w=bare(4, 4),
            v=bare(4, 4),
            head=head(),
        ),
        floats(4),
    ),
    "bilinear": lambda: (Net(lambda m, x: m.a(x, x.sin()), a=nn.Bilinear(4, 4, 3)), floats(4)),
    "custom function": lambda: (
        Net(
            lambda m, x: m.head(Cube.apply(m.a(x), m.w)), a=nn.Linear(4, 4), w=bare(4), head=head()
        ),
        floats(4),
    ),
    "called twice": lambda: (
        Net(lambda m, x: m.head(m.a(m.a(x).tanh())), a=nn.Linear(4, 4), head=head()),
        floats(4),
    ),
    "conv twice": lambda: (
        Net(lambda m, x: m.a(m.a(x).tanh()).mean(2), a=nn.Conv1d(3, 3, 2)),
        floats(3, 6),
    ),
    "tied": lambda: (tied(), tokens()),
    "weight alone": lambda: (
        Net(
            lambda m, x: m.head(F.linear(m.a(x).tanh(), m.a.weight.t()) + m.a.weight.sum(0)),
            a=nn.Linear(4, 5),
            head=head(),
        ),
        floats(4),
    ),
    "weight norm": lambda: (
        chain(
            parametrizations.weight_norm(nn.Linear(4, 5)),
            parametrizations.spectral_norm(nn.Linear(5, 4)),
        ),
        floats(4),
    ),
    "frames": lambda: (
        Net(
            lambda m, x: m.head(m.a(x.flatten(0, 1)).tanh().reshape(len(x), -1, 4).mean(1)),
            a=nn.Conv1d(2, 4, 3),
            head=head(),
        ),
        floats(3, 2, 3),
    ),
    "experts": lambda: (Net(experts, a=nn.Linear(4, 4), b=nn.Linear(4, 4), head=head()), floats(4)),
    "sorted": lambda: (Net(sorted_rows, a=nn.Linear(4, 4), head=head()), floats(4)),
    "reversed": lambda: (
        Net(lambda m, x: m.head(m.a(x.flip(0)).flip(0).tanh()), a=nn.Linear(4, 4), head=head()),
        floats(4),
    ),
    "siamese": lambda: (
        Net(
            lambda m, x, z: m.head(torch.mul(*m.a(torch.cat([x, z])).chunk(2))),
            a=nn.Linear(4, 4),
            head=head(),
        ),
        lambda n: (torch.randn(n, 4), torch.randn(n, 4)),
    ),
    "unused": lambda: (Net(lambda m, x: m.head(x), spare=nn.Linear(2, 2), head=head()), floats(4)),
    "in place": lambda: (
        Net(
            lambda m, x: m.head(m.a(x.mul_(2)).add_(1).relu_().mean(1)),
            a=nn.Linear(4, 4),
            head=head(),
        ),
        floats(2, 4),
    ),
    "checkpointed": lambda: (
        Net(
            lambda m, x: m.head(checkpoint(m.a, x, use_reentrant=False)),
            a=nn.Sequential(nn.Linear(4, 4), nn.Tanh()),
            head=head(),
        ),
        floats(4),
    ),
    "mixes examples": lambda: (
        Net(lambda m, x: m.head(m.a(x) + m.a(x).mean(0).tanh()), a=nn.Linear(4, 4), head=head()),
        floats(4),
    ),
    "log softmax": lambda: (
        nn.Sequential(nn.Linear(4, 5), nn.Tanh(), head(5), nn.LogSoftmax(1)),
        floats(4),
    ),
    "squeezed": lambda: (Net(lambda m, x: m.head(x).squeeze(), head=head()), floats(4)),
}


def build(name, seed=0):
    """The model with its lazy layers made and its statistics moved, and its input maker."""
    torch.manual_seed(seed)
    model, make = ARCHITECTURES[name]()
    model(*make(8))
    return model, make
