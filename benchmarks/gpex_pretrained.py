"""GPEX on pretrained models. Prints their tables in docs/fidelity.md.

    python -m benchmarks.gpex_pretrained --data FOLDER [TABLE ...]

Each row is kept under `.cache/gpex`, so a killed run resumes. Delete that folder to measure again.
"""

import argparse
import copy
from contextlib import ExitStack
from functools import lru_cache, partial
from statistics import fmean
from time import process_time
from unittest.mock import patch

import timm
import torch
import torch.nn.functional as F
from captum.attr import IntegratedGradients, LayerGradCam, LayerIntegratedGradients
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from benchmarks import fidelity, fine_tuning, gpex_tasks
from benchmarks.datasets import DOWNLOADS, images, text_rows
from benchmarks.fine_tuning import collate
from benchmarks.results import kept
from benchmarks.tables import by_rows
from captum_gpex.gpex import default_mapping
from captum_gpex.problem import read_batch

MAIN = "ResNet-18", "dinov2-small", "DistilBERT"
IMAGES = {  # with the layer at which Grad-CAM looks
    "ResNet-18": "layer4",
    "dinov2-small": "dinov2.encoder.layer.11.norm1",
    "ResNet-50": "resnet.encoder.stages.3",
    "DeiT-tiny": "blocks.11.norm1",
    "ViT-tiny": "encoder.layers.encoder_layer_11.ln_1",
}
TEXTS = "BERT, 2 layers", "DistilBERT", "MiniLM"
PAIRS = 16


@lru_cache(1)
def fitted(name, folder, planted=False):
    task = gpex_tasks.load(name, folder, planted)
    start = process_time()
    gpex = cg.GPEX(task.model, task.loader).fit(show_progress=False)
    return task, gpex, process_time() - start


def labels(rows):
    return torch.stack([row["labels"] if isinstance(row, dict) else row[1] for row in rows])


def matched(gpex, test, seconds, forward):
    found = gpex.fidelity(test)
    return {
        "Rows": f"{len(gpex.train_dataset.dataset if forward[0] else gpex.train_dataset):,}",
        "Heads": f"{len(found.correlation):,}",
        "Worst correlation": f"{found.correlation.min():.4f}",
        "Same decision": f"{found.agreement:.1%}",
        "Fit (s)": f"{seconds:.1f}",
        "Forward pass (s)": f"{forward[1]:.1f}",
    }


def forward_pass(model, rows):
    """Whether the rows are texts, and the seconds of a plain loop over them."""
    start, text = process_time(), isinstance(rows[0], dict)
    for batch in DataLoader(rows, 32, collate_fn=collate):
        fine_tuning.run(model, batch)
    return text, process_time() - start


def matching(name, folder):
    if name == "ResNet-18, 1,000 classes":
        task, model = (
            gpex_tasks.load("ResNet-18", folder),
            timm.create_model(fine_tuning.RESNET, True),
        )
        train = rows = TensorDataset(*task.train[:500])
        test = task.test.tensors[0]
    elif name in ("pythia-14m", "distilgpt2"):
        source = fine_tuning.PYTHIA if name == "pythia-14m" else fine_tuning.DISTILGPT2
        model = fine_tuning.language_model(source)
        rows, test = fine_tuning.tokenized(source, "agnews2", 20, 500, 100, folder, prompt=0)
        train, test = DataLoader(rows, collate_fn=collate), collate(test)
    else:
        task, gpex, seconds = fitted(name, folder)
        return matched(gpex, task.inputs(task.test), seconds, forward_pass(task.model, task.train))
    start = process_time()
    gpex = cg.GPEX(model.eval(), train).fit(show_progress=False)
    return matched(gpex, test, process_time() - start, forward_pass(model, rows))


def unfamiliar(task, folder):
    """Two kinds of input that the model was not trained on."""
    if task.tokenizer is None:
        side = task.train[0][0].shape[-1]
        tissue = images("kather", folder=folder)[1].tensors[0][::10]
        digits = 2 * images("mnist", 1, folder)[1].tensors[0][:100].repeat(1, 3, 1, 1) - 1
        both = {"tissue": tissue, "digits": digits}
        return {kind: TensorDataset(gpex_tasks.enlarged(x, side)) for kind, x in both.items()}
    comments = [row["text"] for row in text_rows("toxicity", folder)[1][:100]]
    words = torch.randint(2000, 30_000, (100, 30), generator=torch.Generator().manual_seed(0))
    both = {"comments": comments, "random words": task.tokenizer.batch_decode(words)}
    encoded = {k: task.tokenizer(v, truncation=True, max_length=32) for k, v in both.items()}
    return {
        kind: [
            {"input_ids": (ids := torch.tensor(row)), "attention_mask": 1 + 0 * ids} for row in e
        ]
        for kind, e in ((kind, each["input_ids"]) for kind, each in encoded.items())
    }


def head_problem(name, folder):
    """A task as its last layer, with the features of training, test and unfamiliar examples."""

    def compute():
        task = gpex_tasks.load(name, folder)
        sets = {"train": task.train, "test": task.test} | unfamiliar(task, folder)
        found = {key: task.features(rows) for key, rows in sets.items()}
        return found, labels(task.train), labels(task.test), task.head.state_dict()

    found, known, wanted, weights = kept(DOWNLOADS / "gpex" / f"{name} features.pt", compute)
    head = torch.nn.Linear(*weights["weight"].shape[::-1])
    head.load_state_dict(weights)
    return head, found.pop("train"), known, found.pop("test"), wanted, found


def auroc(score, usual, unusual):
    truth = [0] * len(usual) + [1] * len(unusual)
    return roc_auc_score(truth, torch.cat([score(usual), score(unusual)]))


def variance_of(gpex):
    return lambda x: gpex.posterior(x).variance.mean(1)


def neighbours(name, folder):
    task, gpex, _ = fitted(name, folder)
    _, train, known, test, wanted, _ = head_problem(name, folder)
    ours = gpex.neighbors(task.inputs(task.test)).indices
    cosine = (F.normalize(test) @ F.normalize(train).T).topk(10).indices
    shares = [(known[found] == wanted[:, None]) for found in (ours, cosine)]
    shares.append((ours[..., None] == cosine[:, None]).any(2))
    titles = "GPEX", "Cosine of the features", "In both lists"
    return {title: f"{share.float().mean():.1%}" for title, share in zip(titles, shares)}


def variance(name, folder):
    task, gpex, _ = fitted(name, folder)
    head, train, _, test, _, others = head_problem(name, folder)
    inputs = {"test": task.test} | unfamiliar(task, folder)
    ours = {kind: variance_of(gpex)(task.inputs(rows)) for kind, rows in inputs.items()}
    peers = {
        "Top softmax probability": lambda x: -head(x).softmax(1).amax(1),
        "Distance to the nearest neighbour": lambda x: (
            -(F.normalize(x) @ F.normalize(train).T).amax(1)
        ),
    }
    row = {"Unfamiliar": others.keys()}
    row["Variance"] = [f"{auroc(torch.clone, ours['test'], ours[kind]):.2f}" for kind in others]
    row |= {k: [f"{auroc(f, test, x):.2f}" for x in others.values()] for k, f in peers.items()}
    return {title: "; ".join(cells) for title, cells in row.items()}


def pairs(task, gpex, rows):
    """Each of these queries with its nearest neighbour and its predicted class."""
    for row in rows:
        head = int(task.logits(query := task.inputs([row])).argmax())
        yield query, task.inputs([task.train[gpex.neighbors(query, 1, head).indices.item()]]), head


def grad_cam(gpex, layer, x, z, head):
    """Captum's, of the similarity. A transformer's patches are laid out as a map."""
    grid = torch.nn.Identity()

    def laid_out(_, __, result):
        if result.ndim == 4:
            return grid(result)
        patches = result[:, 1:].mT.unflatten(2, (round(result.shape[1] ** 0.5), -1))
        return torch.cat([result[:, :1], grid(patches).flatten(2).mT], 1)

    kernel, heads = gpex._learned, torch.tensor([head])
    partner = kernel.run(read_batch(z))[1].directions(heads)

    def similarity(x):  # with the partner fixed, so that the layer runs once
        return (kernel.differentiable(read_batch(x)).directions(heads) * partner).sum(1)

    with kernel.network.module(layer).register_forward_hook(laid_out):
        heat = LayerGradCam(similarity, grid).attribute(x.clone().requires_grad_())
    return F.interpolate(heat, x.shape[2:], mode="bilinear").detach()


def blocks(count, side):
    return F.interpolate(torch.eye(count**2).view(-1, 1, count, count), side) > 0


def image_maps(name, folder):
    task, gpex, _ = fitted(name, folder)
    methods = {
        "SimilarityMap": cg.SimilarityMap(gpex).attribute,
        "fine=True": cg.SimilarityMap(gpex, fine=True).attribute,
        "Chance": lambda x, *_: torch.rand_like(x),
        "Grad-CAM": lambda *pair: grad_cam(gpex, IMAGES[name], *pair),
        "Integrated gradients": lambda x, z, head: IntegratedGradients(gpex.similarity).attribute(
            x, x.mean((2, 3), keepdim=True).expand_as(x), None, (z, head), 16, "gausslegendre"
        ),
    }
    found = {method: [] for method in methods}
    for x, z, head in pairs(
        task, gpex, (task.test[i] for i in range(PAIRS if name in MAIN else PAIRS // 2))
    ):
        grids, side = [blocks(count, x.shape[-1]) for count in (4, 5)], x.shape[-1]
        grey, blurred = (
            x.mean((2, 3), keepdim=True),
            F.interpolate(F.avg_pool2d(x, side // 4), side, mode="bilinear"),
        )
        left = [gpex.similarity(torch.where(grid, grey, x), z, head) for grid in grids]
        for method, explain in methods.items():
            start = process_time()
            heat = explain(x, z, head).sum(1, keepdim=True).float()
            seconds = process_time() - start
            ranks = [spearmanr((heat * g).sum((1, 2, 3)), -each)[0] for g, each in zip(grids, left)]
            coarse = F.avg_pool2d(heat, 8)
            top = grids[1][(heat * grids[1]).sum((1, 2, 3)).topk(5).indices].any(0)
            fall = -gpex.similarity(torch.cat([x, blurred.where(top, x)]), z, head).diff()
            kept_variance = coarse.var(correction=0) / heat.var(correction=0)
            found[method].append([*ranks, float(fall), float(kept_variance), seconds])
    return {method: torch.tensor(rows).nanmean(0).tolist() for method, rows in found.items()}


def token_maps(name, folder):
    task, gpex, _ = fitted(name, folder)
    mask, table = task.tokenizer.mask_token_id, task.model.get_input_embeddings()

    def integrated(x, z, head):
        kernel, heads = gpex._learned, torch.tensor([head])
        partner = kernel.run(read_batch(z))[1].directions(heads)

        def similarity(ids):
            batch = read_batch({"input_ids": ids})
            return kernel.differentiable(batch).directions(heads.expand(len(ids))) @ partner[0]

        start = x["input_ids"].clone()
        start[:, 1:-1] = mask
        method = LayerIntegratedGradients(similarity, kernel.network.module(table))
        return method.attribute(x["input_ids"], start, n_steps=16).sum(2)

    methods = {
        "SimilarityMap": lambda *pair: cg.SimilarityMap(gpex).attribute(*pair)["input_ids"],
        "Integrated gradients": integrated,
    }
    found = {method: [] for method in methods}
    for x, z, head in pairs(task, gpex, task.test[: 2 * PAIRS]):
        ids = x["input_ids"]
        hidden = ids.repeat(ids.shape[1], 1).fill_diagonal_(mask)[1:-1]
        others = ~torch.eye(ids.shape[1], dtype=torch.bool)[1:-1]
        deleted = ids.expand_as(others)[others].view(len(others), -1)
        left = [gpex.similarity({"input_ids": each}, z, head) for each in (hidden, deleted)]
        for method, explain in methods.items():
            start = process_time()
            shares = explain(x, z, head)[0, 1:-1]
            seconds = process_time() - start
            found[method].append([*(spearmanr(shares, -each)[0] for each in left), seconds])
    return {method: torch.tensor(rows).mean(0).tolist() for method, rows in found.items()}


def shortcut(name, folder):
    """Test examples of class 0 that carry the mark of class 1, and that the model gets wrong."""
    task, gpex, _ = fitted(name, folder, True)
    rows = [task.test[i] for i in (labels(task.test) == 0).nonzero()[:60, 0]]
    fooled = task.logits(task.inputs(rows)).argmax(1) == 1
    rows, explain = [row for row, wrong in zip(rows, fooled) if wrong], cg.SimilarityMap(gpex)
    marked = labels(task.train)[gpex.neighbors(task.inputs(rows)).indices].float().mean()
    found = []
    for x, z, head in pairs(task, gpex, rows[: PAIRS // 2 if task.tokenizer is None else PAIRS]):
        for one, other in (x, z), (z, x):
            heat = explain.attribute(one, other, head)
            if task.tokenizer is None:
                heat, mark = heat[0].sum(0), gpex_tasks.corner(one)
            else:
                word = task.tokenizer.convert_tokens_to_ids(gpex_tasks.WORD)
                heat, mark = heat["input_ids"][0, 1:-1], one["input_ids"][0, 1:-1] == word
            share = heat[mark].sum() / heat.sum()
            found.append([mark.flatten()[heat.argmax()], share, mark.float().mean()])
    peak, share, area = torch.tensor(found).view(-1, 2, 3).mean(0).T
    return {
        "Fooled": f"{fooled.float().mean():.0%}",
        "Neighbours with the mark": f"{marked:.0%}",
        "Peak on the mark": "{:.0%}; {:.0%}".format(*peak),
        "Share of the map": "{:.0%}; {:.0%}".format(*share),
        "Share of the input": f"{area.mean():.0%}",
    }


def last_taps(problem, find=default_mapping.find_taps):
    return [tap for tap in find(problem) if tap.last]


def everything(values, hidden):
    return values, hidden


VARIANTS = {
    "The default": {},
    "dim=20": {"dim": 20},
    "dim=128": {"dim": 128},
    "noise=1": {"noise": 1},
    "No value": {"VALUE": 1e-12, "noise": 0.01},
    "No constant": {"CONSTANT": 1e-12, "noise": 0.01},
    "No novelty": {"NOVELTY": 0},
    "No layer before the last": {"find_taps": last_taps},
    "No sifting of outliers": {"_ordinary": everything},
}


def parts(variant, folder):
    """On the last layers of three models, a small CNN with a corrupt row, and an MLP."""
    changes = copy.copy(VARIANTS[variant])
    options = {key: changes.pop(key) for key in ("dim", "noise") if key in changes}
    problems = [head_problem(name, folder) for name in MAIN]
    model, train, test = fidelity.trained("kather", folder)
    (x, y), (queries, wanted) = train[:500], test[:]
    x = x.index_fill(0, torch.tensor(5), -999)
    shuffled = queries.flatten(2)[..., torch.randperm(48 * 48)].view_as(queries)
    problems.append((model, x, y, queries, wanted, {"negatives": -queries, "shuffled": shuffled}))
    model = fidelity.trained("modulo_mlp", folder)[0]
    train, test = fidelity.mnist(4000, folder)
    others = {"negatives": 1 - test[:300][0], "transposed": test[:300][0].mT.contiguous()}
    problems.append((model, *train[:], *test[:1000], others))
    rows = []
    for model, x, y, queries, wanted, others in problems:
        with ExitStack() as stack:
            for key, value in changes.items():
                stack.enter_context(patch.object(default_mapping, key, value))
            gpex = cg.GPEX(model, TensorDataset(x), **options).fit()
        found, near = gpex.fidelity(queries), gpex.neighbors(queries).indices
        error = (found.error / found.outputs.std(0)).max()
        detection = fmean(auroc(variance_of(gpex), queries, each) for each in others.values())
        rows.append(
            [
                f"{error:.1%}",
                f"{(y[near] == wanted[:, None]).float().mean():.1%}",
                f"{detection:.2f}",
            ]
        )
    return dict(zip(("Error", "Neighbours' class", "AUROC"), map("; ".join, zip(*rows))))


def by_method(*titles):
    def rows(name, found):
        for method, values in found.items():
            yield f"{name}: {method}", {t: f"{v:.2f}" for t, v in zip(titles, values)}

    return rows


def plain(name, row):
    yield name, row


TABLES = {
    "matching": (matching, [*MAIN, "ResNet-18, 1,000 classes", "pythia-14m", "distilgpt2"], plain),
    "neighbours": (neighbours, MAIN, plain),
    "variance": (variance, MAIN, plain),
    "images": (image_maps, IMAGES, by_method("4 × 4", "5 × 5", "Blurred", "Coarse", "Seconds")),
    "tokens": (token_maps, TEXTS, by_method("Masked", "Deleted", "Seconds")),
    "shortcut": (shortcut, MAIN, plain),
    "parts": (parts, VARIANTS, plain),
}


@torch.no_grad()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="*", metavar="TABLE", help=f"any of {', '.join(TABLES)}")
    parser.add_argument("--data", help="the folder that benchmarks/datasets.py describes")
    parser.add_argument("--only", nargs="+", help="these rows alone")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    tables = {title: TABLES[title] for title in arguments.tables or TABLES}
    names = dict.fromkeys(name for _, rows, _ in tables.values() for name in rows)
    found = {title: [] for title in tables}
    for name in arguments.only or names:  # model by model, so that each is fitted once
        for title, (measure, rows, shown) in tables.items():
            if name in rows:
                torch.manual_seed(0)
                path = DOWNLOADS / "gpex" / f"{title} {name}.pt"
                found[title] += shown(name, kept(path, partial(measure, name, arguments.data)))
    for title, rows in found.items():
        print(f"\n## {title}\n\n{by_rows(rows)}", flush=True)


if __name__ == "__main__":
    main()
