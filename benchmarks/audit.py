"""The audit beside what users would pick instead: the table of docs/audit.md.

python -m benchmarks.audit [tasks]       --quick leaves out cleanlab, which trains five times
python -m benchmarks.audit --rows 100000
"""

import argparse
import sys
import time

import torch
import torch.nn.functional as F
from sklearn.metrics import average_precision_score

import captum_gpex as cg
from benchmarks.fine_tuning import IGNORED
from benchmarks.measure import measure
from benchmarks.noisy import TASKS, Bench, as_data_set, flag_loss, part, value_loss
from benchmarks.tables import by_rows
from captum_gpex.tensors import rows as flat


def cleanlab(bench):
    """Each of its scores for that kind of label, on five-fold predictions."""
    from cleanlab import rank
    from cleanlab.multilabel_classification import rank as multilabel
    from cleanlab.regression import rank as regression
    from cleanlab.token_classification import rank as tokens

    outputs, y = bench.five_fold(), bench.y
    if bench.task.loss is value_loss:
        score, data = regression.get_label_quality_scores, (y[:, 0].numpy(), outputs[:, 0].numpy())
        return [score(*data, method=method) for method in ("outre", "residual")]
    if bench.task.loss is flag_loss:
        flags = [row.nonzero()[:, 0].tolist() for row in y]
        return [multilabel.get_label_quality_scores(flags, outputs.sigmoid().numpy())]
    p = outputs.softmax(-1)
    if y.ndim == 2:
        tags = [row[row != IGNORED].tolist() for row in y]
        p = [each[row != IGNORED].numpy() for each, row in zip(p, y)]
        return [tokens.get_label_quality_scores(tags, p)[0]]
    methods = "self_confidence", "normalized_margin"
    return [rank.get_label_quality_scores(y.numpy(), p.numpy(), method=m) for m in methods]


def row(name, quick, alone=False):
    bench = Bench(name)
    wrong, model = bench.wrong, bench.model

    def precision(scores):
        return average_precision_score(wrong, scores)

    cells = {
        "Final loss": f"{precision(bench.task.loss(bench.outputs, bench.y)):.3f}",
        "Tracked loss": f"{precision(bench.trained[1]):.3f}",
    }
    if not quick:
        cells["cleanlab"] = f"{max(precision(-each) for each in cleanlab(bench)):.3f}"
    loss_fn = F.mse_loss if bench.task.loss is value_loss else None
    start = time.process_time()
    base = model if alone else None  # a base that equals the model counts as none
    found = cg.audit(model, bench.train_set, base=base, loss_fn=loss_fn, show_progress=False)
    seconds = time.process_time() - start
    suggested, true = flat(found.suggested)[wrong].float(), flat(bench.true)[wrong].float()
    near = bench.true.std() / 2 if loss_fn else 0
    right = ((suggested - true[:, : suggested.shape[1]]).abs() <= near).all(1)
    return cells | {
        "`audit`": f"**{precision(found.scores):.3f}**",
        "Suggestions": f"{right.float().mean():.0%}",
        "Count": f"{found.count} of {int(wrong.sum())}",
        "Epochs": f"{seconds / bench.epoch():.2g}",
    }


def large(size):
    """The BERT's own rows, many times over."""
    bench = Bench("bert")
    rows = torch.arange(size) % len(bench.y)
    model, data = bench.model, as_data_set(part(bench.x, rows), bench.y[rows])
    start, peak = time.process_time(), measure(lambda: cg.audit(model, data), patience=0)
    seconds = time.process_time() - start
    epochs = seconds / (bench.epoch() * size / len(bench.y))
    print(f"{size:,} rows: {seconds:.0f} s, {epochs:.2f} epochs, {peak.memory} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS))
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--no-base", action="store_true")
    parser.add_argument("--rows", type=int)
    options, rows = parser.parse_args(), {}
    torch.set_num_threads(1)
    if options.rows:
        return large(options.rows)
    for name in options.tasks:
        rows[f"`{name}`"] = cells = row(name, options.quick, options.no_base)
        print(name, *cells.values(), file=sys.stderr, flush=True)
    print(by_rows(rows.items()))


if __name__ == "__main__":
    main()
