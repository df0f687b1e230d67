"""The tracker against sums kept by hand, in the loops that users write."""

import copy
import io
from itertools import cycle

import lightning
import pytest
import torch
import torch.nn.functional as F
from oracle import assert_close
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, TensorDataset

import captum_gpex as cg
from captum_gpex.errors import InputError

N = 22


class Noisy(TensorDataset):
    """Augments its inputs, and gives the index so that a test can keep its own sums."""

    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 0.1 * torch.randn(4), index, y


def start():
    torch.manual_seed(0)
    x = torch.randn(N, 4)
    return nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.2), nn.Linear(6, 3)), (x, x[:, :3].argmax(1))


def train(tracked=True, optimizer=torch.optim.SGD, every=1, scaler=None, **loading):
    model, data = start()
    loader = DataLoader(Noisy(*data), 5, shuffle=True, **loading)
    optimizer = optimizer(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)
    tracker = cg.Tracker(model, optimizer, loader, scaler=scaler) if tracked else None
    scaling = scaler or torch.amp.GradScaler("cpu", enabled=False)
    sums, losses, pending, calls = torch.zeros(N, 3), torch.zeros(N), torch.zeros(N, 3), 0
    for _ in range(4):
        for x, index, y in tracker or loader:
            with torch.autocast("cpu", torch.float16, enabled=scaler is not None):
                outputs = model(x)
                loss = F.cross_entropy(outputs, y) / every
            model(data[0])  # a validation pass, even with gradients on
            scaling.scale(loss).backward()
            residual = F.one_hot(y, 3) - outputs.detach().float().softmax(1)
            pending[index] += residual / len(x) / every
            losses[index] += F.cross_entropy(outputs.detach().float(), y, reduction="none") / 4
            if (calls := calls + 1) % every == 0:
                if all(p.grad.isfinite().all() for p in model.parameters()):
                    sums += optimizer.param_groups[0]["lr"] * pending
                scaling.step(optimizer)
                scaling.update()
                optimizer.zero_grad()
                pending.zero_()
        scheduler.step()
    return model, tracker, sums, losses


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"optimizer": torch.optim.Adam, "every": 2},
        {
            "optimizer": lambda parameters, rate: torch.optim.SGD(parameters, rate, 0.9),
            "num_workers": 2,
            "multiprocessing_context": "fork",  # or each epoch's workers import torch anew
        },
        {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"},
    ],
)
@pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")
def test_record_is_right_and_training_is_unchanged(options):
    model, tracker, sums, losses = train(**options)
    state = torch.get_rng_state()
    assert_close(tracker.importance, sums)
    assert_close(tracker.mean_loss, losses)
    assert all(map(torch.equal, model.parameters(), train(False, **options)[0].parameters()))
    assert torch.equal(state, torch.get_rng_state()) and not model._forward_hooks
    clean = TensorDataset(*start()[1])
    assert cg.TrackingRepresenter(model, clean, tracker).self_influence().shape == (N,)


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("fused", [False, True])
def test_mixed_precision_with_skipped_steps(fused):
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**21, growth_interval=3)
    _, tracker, sums, _ = train(
        optimizer=lambda *a: torch.optim.SGD(*a, fused=fused), scaler=scaler
    )
    assert scaler.get_scale() < 2.0**21
    assert_close(tracker.importance, sums, 5e-3)


def run(tracker, model, optimizer, epochs):
    for _ in range(epochs):
        for x, y in tracker:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()


def test_linear_model_is_its_own_representer_sum():
    _, (x, y) = start()
    model = nn.Linear(4, 3)
    initial, optimizer = model(x).detach(), torch.optim.SGD(model.parameters(), 0.2)
    tracker = cg.Tracker(model, optimizer, DataLoader(TensorDataset(x, y), 7, shuffle=True))
    run(tracker, model, optimizer, 5)
    scores = cg.TrackingRepresenter(model, TensorDataset(x, y), tracker).attribute(x, 1)
    assert_close(scores.sum(1), (model(x).detach() - initial)[:, 1])


def test_resume_and_bounded_snapshots():
    trackers = []
    for epochs in ([20], [7, 13]):
        model, data = start()
        optimizer, file = torch.optim.SGD(model.parameters(), 0.1), None
        for count in epochs:
            tracker = cg.Tracker(
                model, optimizer, DataLoader(TensorDataset(*data), 5, True), max_snapshots=4
            )
            if file:
                tracker.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            run(tracker, model, optimizer, count)
            torch.save(tracker.state_dict(), file := io.BytesIO())
        trackers.append(tracker)
    assert_close(trackers[1].importance, trackers[0].importance, 1e-12)
    assert list(trackers[1].snapshots) == list(trackers[0].snapshots) == [0, 36, 51, 73]
    assert torch.equal(trackers[0].snapshots[0]["0.weight"], start()[0][0].weight)


def test_copies_made_in_the_loop_leave_the_tracker_behind():
    model, data = start()
    tracker = cg.Tracker(
        model, torch.optim.SGD(model.parameters(), 0.1), DataLoader(TensorDataset(*data), 5)
    )
    for x, _ in tracker:
        torch.save(model, io.BytesIO())
        copy.deepcopy(model)(x).sum().backward()
    assert not tracker._pending.take()


def test_reading_ahead_is_refused():
    model, data = start()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    tracker = cg.Tracker(model, optimizer, DataLoader(TensorDataset(*data), 2, shuffle=True))
    batches = iter(tracker)
    batch = next(batches)
    for upcoming in batches:
        run([batch], model, optimizer, 1)
        batch = upcoming
    with pytest.raises(InputError, match="ahead"):
        cg.TrackingRepresenter(model, TensorDataset(*data), tracker).fit()


def test_split_batches_are_refused():
    model, data = start()
    tracker = cg.Tracker(model, None, DataLoader(TensorDataset(*data), 6))
    with pytest.raises(InputError, match="record"):
        for x, y in tracker:
            F.cross_entropy(model(x[:3]), y[:3]).backward()


@pytest.mark.filterwarnings("ignore")
def test_lightning(tmp_path):
    model, data = start()
    sums = torch.zeros(N, 3)

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = model

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            self.tracker = cg.Tracker(self.net, optimizer, loader)
            return optimizer

        def training_step(self, batch, _):
            x, index, y = batch
            outputs = self.net(x)
            self.tracker.record(index, outputs)
            sums[index] += 0.05 * (F.one_hot(y, 3) - outputs.detach().softmax(1)) / len(x) / 2
            return F.cross_entropy(outputs, y)

        def validation_step(self, batch, _):
            self.tracker.record(batch[1], self.net(batch[0]))

    loader, module = DataLoader(Noisy(*data), 5, shuffle=True), Module()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "accelerator": "cpu"}
    lightning.Trainer(max_epochs=3, accumulate_grad_batches=2, callbacks=saver, **quiet).fit(
        module, loader, loader
    )
    assert_close(module.tracker.importance, sums)
    clean, last = TensorDataset(*data), sorted(tmp_path.iterdir())[-1]
    cg.TrackingRepresenter(model, clean, module.tracker).fit()
    found = cg.TrackingRepresenter.from_checkpoints(model, clean, last).influence(data)
    assert_close(found, cg.TargetDerivative(model, clean).influence(data))
    assert len(cg.TracInCP(model, clean, tmp_path).fit().checkpoints) == 3


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("extra", ["saliency", "undone", "zeroed", "explainer"])
def test_passes_that_train_nothing_stay_out(extra, accumulate):
    def run(extra):
        model, data = start()
        model[1].p, train = 0, TensorDataset(*data)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        tracker = cg.Tracker(model, optimizer, DataLoader(train, 6))
        for step, (x, y) in enumerate(tracker):
            if extra == "saliency":
                torch.autograd.grad(F.cross_entropy(model(x.requires_grad_()), y), x)
            if extra in ("undone", "zeroed") and step % accumulate == 0:
                (torch.nan * F.cross_entropy(model(x), y)).backward()
                optimizer.zero_grad(set_to_none=extra == "undone")
            (F.cross_entropy(model(x), y) + F.cross_entropy(model(-x), y)).backward()
            if extra == "explainer":
                cg.TargetDerivative(model, train).influence((x[:2], y[:2]))
            if (step + 1) % accumulate == 0:
                optimizer.step()
                optimizer.zero_grad()
        return tracker.importance

    assert run(None).any(1).all() and torch.equal(run(extra), run(None))


@pytest.mark.parametrize("fault", ["cycle", "second optimiser"])
def test_a_record_that_missed_most_of_training_is_refused(fault):
    model, data = start()
    optimizers = [torch.optim.SGD(model.parameters(), 0.1) for _ in range(2)]
    tracker = cg.Tracker(model, optimizers[0], DataLoader(TensorDataset(*data), 11))
    batches = cycle(tracker) if fault == "cycle" else (b for _ in range(6) for b in tracker)
    for step, (x, y) in zip(range(12), batches):
        model.zero_grad()
        F.cross_entropy(model(x), y).backward()
        optimizers[fault != "cycle" and step >= 2].step()
    with pytest.raises(InputError, match="recorded 2 steps and missed"):
        cg.TrackingRepresenter(model, TensorDataset(*data), tracker).fit()


def tracked_epoch(model, loader, loss_fn, order=lambda x: slice(None)):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    tracker, losses = cg.Tracker(model, optimizer, loader), []
    for x, y in tracker:
        optimizer.zero_grad()
        loss_fn(outputs := model(x[order(x)]), y[order(x)]).backward()
        optimizer.step()
        losses += [loss_fn(f[None], wanted[None]) for f, wanted in zip(outputs.detach(), y)]
    return tracker, losses


def test_loop_that_sorts_each_batch_leaves_the_same_record():
    model, data = nn.Linear(4, 2), TensorDataset(torch.randn(20, 4), torch.randn(20, 2))
    plain, _ = tracked_epoch(copy.deepcopy(model), DataLoader(data, 8), F.mse_loss)
    found, _ = tracked_epoch(model, DataLoader(data, 8), F.mse_loss, lambda x: x[:, 0].argsort())
    assert_close(found.importance, plain.importance)
    assert_close(found.mean_loss, plain.mean_loss)


def test_tracker_of_another_run_is_refused():
    data = TensorDataset(torch.randn(20, 4), torch.arange(20) % 3)
    tracker, _ = tracked_epoch(nn.Linear(4, 3), DataLoader(data, 8), F.cross_entropy)
    with pytest.raises(InputError, match="another"):
        cg.TrackingRepresenter(nn.Linear(4, 3), data, tracker).fit()


def test_mean_loss_of_tokens_whose_number_varies_by_batch():
    def collate(rows):
        ids, tags = zip(*rows)
        return pad_sequence(ids, True), pad_sequence(tags, True, -100)

    model = nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 3))
    rows = [(torch.randint(1, 20, (n,)), torch.randint(3, (n,))) for n in (5, 9, 4, 4, 12, 6)]
    loader = DataLoader(rows, 2, collate_fn=collate)
    tracker, losses = tracked_epoch(model, loader, lambda f, y: F.cross_entropy(f.mT, y))
    assert_close(tracker.mean_loss, torch.stack(losses))
