"""The index on a fine-tuned two-layer BERT: the tables of docs/index.md.

python -m benchmarks.index [--data FOLDER] [--parts answers scale]
"""

import argparse
import multiprocessing
import shutil
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import captum_gpex as cg
from benchmarks.fine_tuning import FINE_TUNINGS, collate
from benchmarks.measure import measure
from benchmarks.tables import by_rows

TASK = replace(FINE_TUNINGS["bert"], size=12_000, queries=30)
EXPLAINERS = {
    "Tangent": cg.TargetDerivative,
    "EK-FAC": partial(cg.TargetDerivative, kernel=cg.kernels.Influence("ekfac")),
    "`recommended`": cg.recommended,
}


def texts(options, count):
    """News texts. Beyond the 12,000 that there are, they repeat with three tokens replaced."""
    rows, queries = TASK.load(options.data)
    generator, found = torch.Generator().manual_seed(0), rows[:count]
    while len(found) < count:
        row = rows[len(found) % len(rows)]
        places = torch.randint(len(row["input_ids"]), (3,), generator=generator)
        tokens = torch.randint(2000, 20_000, (3,), generator=generator)
        found.append(row | {"input_ids": row["input_ids"].index_put((places,), tokens)})
    return found, queries


def model_in(folder):
    model = TASK.model().eval()
    model.load_state_dict(torch.load(folder / "model.pt"))
    return model


def timed(call):
    start = time.process_time()
    return call(), time.process_time() - start


def one_pass(model, rows):
    for batch in DataLoader(rows, 64, collate_fn=collate):
        model(**batch).loss.backward()
    model.zero_grad()


def elsewhere(function, *arguments):
    """Its result in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def first_query(options, folder, rank):
    torch.set_num_threads(1)
    model, (rows, queries) = model_in(folder), texts(options, 2000)
    explainer, loading = timed(lambda: cg.load(folder / "explainer", model, rows))
    ask = lambda: explainer.use_index(folder / "index", rank).influence(queries[:1], k=10)  # noqa: E731
    return loading, timed(ask)[1]


def answers(options, folder):
    """2,000 texts. The exact top ten are those without an index."""
    model, (rows, queries) = model_in(folder), texts(options, 2000)
    floor = timed(partial(one_pass, model, rows))[1]
    mended = [row | {"labels": row["labels"] ^ (i % 20 == 0)} for i, row in enumerate(rows)]
    for name in options.explainers:
        explainer = EXPLAINERS[name](model, rows)
        exact = explainer.influence(queries, k=10).indices
        explainer.save(folder / "explainer")
        for rank in options.ranks:
            explainer = cg.load(folder / "explainer", model, rows)
            shutil.rmtree(folder / "index", ignore_errors=True)
            build = timed(partial(explainer.use_index, folder / "index", rank))[1]
            size = sum(path.stat().st_size for path in (folder / "index").glob("*.shard"))
            each = [timed(partial(explainer.influence, [query], k=10)) for query in queries]
            found = torch.cat([top.indices for top, _ in each])
            loading, first = elsewhere(first_query, options, folder, rank)
            cells = {
                "KiB a text": f"{size / len(rows) / 1024:.0f}",
                "Build (passes a term)": f"{build / floor / len(explainer._engine.terms):.2f}",
                "Top ten kept": f"{(found[:, None] == exact[..., None]).any(2).float().mean():.1%}",
                "A query (s)": f"{sum(seconds for _, seconds in each) / len(each):.2f}",
                "`load` (s)": f"{loading:.2f}",
                "Opening and first query (s)": f"{first:.2f}",
                "`update` ÷ build": f"{timed(partial(explainer.update, mended))[1] / build:.2f}",
            }
            print(name, rank, f"a pass takes {floor:.1f} s", cells, flush=True)
            yield f"{name}, rank {rank}", cells


def build(options, folder, count):
    torch.set_num_threads(1)
    explainer = cg.TargetDerivative(model_in(folder), texts(options, count)[0])
    found = measure(partial(timed, partial(explainer.use_index, folder / "index", 16)), 0)
    return found.value[1], found.mib


def ask(options, folder, count):
    torch.set_num_threads(1)
    rows, queries = texts(options, count)
    explainer = cg.TargetDerivative(model_in(folder), rows)
    opening = timed(partial(explainer.use_index, folder / "index", 16))[1]
    each = [timed(partial(explainer.influence, [query], k=10))[1] for query in queries[:5]]
    scan = timed(partial(explainer.influence, queries[:1]))[1]
    for i in range(0, count, 20):
        rows[i] = rows[i] | {"labels": 1 - rows[i]["labels"]}
    return opening, sum(each) / len(each), scan, timed(partial(explainer.update, rows))[1]


def scale(options, folder):
    """The tangent kernel at rank 16. The larger build is killed half way, and resumed."""
    import psutil

    shards = lambda: len([*(folder / "index").glob("*.shard")])  # noqa: E731
    for count in options.sizes:
        half, spent = shards() * count // options.sizes[0] // 2 * (count > options.sizes[0]), 0
        shutil.rmtree(folder / "index", ignore_errors=True)
        if half:
            context = multiprocessing.get_context("spawn")
            (first := context.Process(target=build, args=(options, folder, count))).start()
            while shards() < half:
                spent = spent if shards() else -sum(psutil.Process(first.pid).cpu_times()[:2])
                time.sleep(0.2)
            spent += sum(psutil.Process(first.pid).cpu_times()[:2])
            first.kill()
        seconds, mib = elsewhere(build, options, folder, count)
        opening, query, scan, update = elsewhere(ask, options, folder, count)
        cells = {"Build (s)": f"{seconds + spent:.1f}", "MiB": f"{mib:,.0f}"}
        cells |= {"Opening (s)": f"{opening:.1f}", "Top ten (s)": f"{query:.2f}"}
        yield (
            f"{count:,}",
            cells | {"All scores (s)": f"{scan:.2f}", "`update` (s)": f"{update:.1f}"},
        )


PARTS = {part.__name__: part for part in (answers, scale)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", help="the data folder; see benchmarks/datasets.py")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--explainers", nargs="+", choices=EXPLAINERS, default=list(EXPLAINERS))
    parser.add_argument("--ranks", nargs="+", type=int, default=[16, 64])
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 100_000])
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        trained = replace(TASK, epochs=2).train(texts(options, 2000)[0], 0)
        torch.save(trained.state_dict(), (folder := Path(name)) / "model.pt")
        for part in options.parts:
            print(f"\n{part}\n\n{by_rows(PARTS[part](options, folder))}", flush=True)


if __name__ == "__main__":
    main()
