"""kronfluence, dattri and bergson on fine-tuned models, each as `scores(model, rows, queries)`."""

import copy
import logging
import tempfile
from collections.abc import Mapping
from contextlib import redirect_stderr
from io import StringIO

import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

from benchmarks.fine_tuning import IGNORED, collate, prediction_score, run
from benchmarks.peers import TRAK_DIMENSIONS


def _trained_layers(model):
    return [
        name
        for name, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.Conv2d) and layer.weight.requires_grad
        if len(layer.weight) < 10_000 and "original_module" not in name
    ]


def kronfluence(model, rows, queries, batch_size=50):
    """EK-FAC of the true Fisher matrix, with its heuristic damping. As in its own examples, it
    covers the trained linear and convolutional layers, but for a vocabulary head."""
    from kronfluence import Analyzer, ScoreArguments, Task, prepare_model
    from kronfluence.utils.dataset import DataLoaderKwargs

    layers, model = _trained_layers(model), copy.deepcopy(model)
    for layer in map(model.get_submodule, layers):  # it knows no subclass
        layer.__class__ = nn.Linear if isinstance(layer, nn.Linear) else nn.Conv2d

    class Measured(Task):
        def compute_train_loss(self, batch, model, sample=False):
            logits, labels = run(model, batch)
            logits, labels = logits.flatten(0, -2), labels.flatten()
            if sample:
                drawn = torch.multinomial(logits.detach().softmax(1), 1)[:, 0]
                labels = drawn.masked_fill(labels == IGNORED, IGNORED)
            return cross_entropy(logits, labels, reduction="sum")

        def compute_measurement(self, batch, model):
            return prediction_score(*run(model, batch)).sum()

        def get_influence_tracked_modules(self):
            return layers

        def get_attention_mask(self, batch):
            return batch["attention_mask"] if isinstance(batch, Mapping) else None

    with tempfile.TemporaryDirectory() as folder:
        options = {"log_level": logging.ERROR, "disable_tqdm": True, "cpu": True}
        prepared = prepare_model(model, Measured())
        analyzer = Analyzer("peer", prepared, Measured(), output_dir=folder, **options)
        analyzer.set_dataloader_kwargs(DataLoaderKwargs(collate_fn=collate))
        analyzer.fit_all_factors("ekfac", rows, per_device_batch_size=batch_size)
        analyzer.compute_pairwise_scores(
            *("pairs", "ekfac", queries, rows, len(queries), batch_size),
            score_args=ScoreArguments(damping_factor=None),
        )
        return -analyzer.load_pairwise_scores("pairs")["all_modules"]


def trak(model, rows, queries, damping=5.0):
    """TRAK on the trained parameters of a classifier, with the damping of `dattri_trak`."""
    from dattri.algorithm.trak import TRAKAttributor
    from dattri.task import AttributionTask

    model = copy.deepcopy(model)
    if hasattr(model, "set_attn_implementation"):
        model.set_attn_implementation("eager")
    names = [name for name, p in model.named_parameters() if p.requires_grad]

    def margin(parameters, example):
        x, *masks, label = (part[None] for part in example)
        additive = [(mask[:, None, None] - 1) * 1e9 for mask in masks]  # vmap can pass these
        outputs = torch.func.functional_call(model, parameters, (x, *additive))
        return prediction_score(getattr(outputs, "logits", outputs), label)[0]

    def columns(some):
        return tuple(batch.values() if isinstance(batch := collate(some), Mapping) else batch)

    def loader(examples):
        return DataLoader(examples, 100, collate_fn=columns)

    task = AttributionTask(margin, model, model.state_dict())
    options = {"projector_kwargs": {"proj_dim": TRAK_DIMENSIONS}, "layer_name": names}
    attributor = TRAKAttributor(task, lambda *pair: margin(*pair).sigmoid(), **options)
    parameters = task.get_param(layer_name=names)[0]
    gradients = attributor.grad_loss_func(parameters, next(iter(loader(rows[:32])))).detach()
    attributor.regularization = damping * len(rows) * float(gradients.square().mean())
    attributor.regularization /= TRAK_DIMENSIONS
    with redirect_stderr(StringIO()), torch.no_grad():
        attributor.cache(loader(rows))
        return attributor.attribute(loader(queries)).T


def bergson(model, rows, queries, side=32, damping=0.1):
    """A language model's projected gradients, under each layer's autocorrelation matrix."""
    import bergson as library
    from datasets import Dataset

    def collected(examples, folder, skip_hessians):
        columns = {key: [row[key].tolist() for row in examples] for key in ("input_ids", "labels")}
        data = Dataset.from_dict(columns | {"length": [*map(len, columns["labels"])]})
        config = library.IndexConfig(run_path=f"{folder}/run", loss_reduction="sum")
        config.partial_run_path.mkdir(exist_ok=True)
        collector = library.InMemoryCollector(
            model=model.base_model,
            processor=library.GradientProcessor(projection_dim=side),
            target_modules=layers,
            **{"data": data, "cfg": config, "skip_hessians": skip_hessians},
        )
        batches = [part.tolist() for part in torch.arange(len(examples)).split(16)]
        options = {"collector": collector, "batches": batches, "cfg": config}
        library.CollectorComputer(model, data, **options).run_with_collector_hooks()
        return collector

    model = copy.deepcopy(model)
    layers = set(_trained_layers(model.base_model))
    with tempfile.TemporaryDirectory() as folder, redirect_stderr(StringIO()):
        train, asked = collected(rows, folder, False), collected(queries, folder, True)

    def part(name):
        values, vectors = train.processor.hessians_eigen[name]
        inverse = vectors / (values + damping * values.mean()) @ vectors.T
        return asked.gradients[name].float() @ inverse.float() @ train.gradients[name].float().T

    return sum(map(part, train.gradients))
