"""Training by steps: epochs of a set length, endless loaders, and resuming inside a pass."""

import itertools
import math
import types

import pytest
import resumable
import torch
import toy
from torch.utils import data

from deepml.reports import ClassificationReport
from deepml.training.sharding import Shards

BATCHES = list(toy.loader())


def assert_same_weights(trainer, other):
    weights = (each.model.state_dict() for each in (trainer, other))
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.parametrize("loader", [toy.loader, BATCHES.copy, lambda: itertools.cycle(BATCHES)])
@pytest.mark.parametrize("calls", [[4], [1, 3]])
def test_the_loader_goes_on_where_it_stopped(loader, calls):
    trainer, plain, loader = toy.trainer(), toy.trainer(), loader()
    for epochs in calls:
        history = trainer.fit(loader, BATCHES, epochs, steps_per_epoch=3)
    toy.epoch_by_hand(plain, (BATCHES * 3)[:12])
    assert_same_weights(trainer, plain)
    assert (trainer.steps, len(history["val_loss"])) == (12, 4)


def test_epochs_as_long_as_the_loader_are_the_usual_ones():
    histories = []
    for steps in (None, 5):
        trainer, loader = toy.trainer(toy.network(torch.nn.Dropout())), toy.loader(shuffle=True)
        histories.append(trainer.fit(loader, loader, 3, steps_per_epoch=steps))
    assert histories[0] == histories[1]


def test_a_group_of_batches_may_span_two_passes():
    trainer, plain = toy.trainer(gradient_accumulation_steps=2), toy.trainer()
    trainer.fit(BATCHES, epochs=2, steps_per_epoch=2)
    pairs = zip((BATCHES * 2)[:8:2], (BATCHES * 2)[1:8:2], strict=True)
    toy.epoch_by_hand(plain, [map(torch.cat, zip(*pair, strict=True)) for pair in pairs])
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())


def test_each_pass_gets_the_next_set_epoch():
    class Told(list):
        def set_epoch(self, epoch):
            told.append(epoch)

    told = []
    toy.trainer().fit(Told(BATCHES), epochs=6, steps_per_epoch=2)
    assert told == [0, 1, 2]


def test_a_sample_may_come_twice_in_a_report():
    report = ClassificationReport(3)
    toy.trainer().fit(toy.loader(), metrics={"report": report}, steps_per_epoch=10)
    assert report.to_dict()["samples"] == 46


@pytest.mark.parametrize("kind", resumable.LOADERS)
def test_a_killed_run_resumes_bit_for_bit(tmp_path, kind):
    whole = resumable.run_by_steps(tmp_path / "whole", kind)
    for killed_at in (1, 4, 6, 11, None):
        resumed = resumable.run_by_steps(tmp_path / "parts", kind, killed_at)
    assert resumed.history == whole.history
    assert resumed.steps == 12
    resumable.assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_random_draws_in_workers_resume_at_the_start_of_a_pass(tmp_path):
    def fit(folder, epochs):
        loader = data.DataLoader(resumable.Noisy(*toy.samples(20).tensors), 5, True, num_workers=1)
        options = {"steps_per_epoch": 4, "checkpoint_dir": tmp_path / folder, "resume": True}
        return toy.trainer().fit(loader, epochs=epochs, **options)

    fit("parts", 1)
    assert fit("parts", 2) == fit("whole", 2)


@pytest.mark.parametrize("loader", [toy.loader, lambda: itertools.cycle(BATCHES)])
def test_one_trainer_may_resume_its_own_run(tmp_path, loader):
    trainer, plain, loader = toy.trainer(), toy.trainer(), loader()
    for epochs in (1, 2, 4):
        trainer.fit(loader, None, epochs, steps_per_epoch=3, checkpoint_dir=tmp_path, resume=True)
    toy.epoch_by_hand(plain, (BATCHES * 3)[:12])
    assert_same_weights(trainer, plain)


class Counted(data.Dataset):
    def __init__(self):
        self.loaded = []

    def __len__(self):
        return 300_000

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.ones(4), 0


def test_skipping_by_index_loads_nothing(tmp_path):
    options = {"steps_per_epoch": 1, "checkpoint_dir": tmp_path, "resume": True}
    toy.trainer().fit(data.DataLoader(Counted(), 2), **options)
    saved = torch.load(tmp_path / "last.pt")
    saved["positions"][0]["taken"] = 100_000
    torch.save(saved, tmp_path / "last.pt")
    toy.trainer().fit(data.DataLoader(dataset := Counted(), 2), epochs=2, **options)
    assert dataset.loaded == [200_000, 200_001]


def test_a_loader_with_a_state_dict_resumes_itself(tmp_path):
    class Stateful:
        at = 0

        def __iter__(self):
            while True:
                given.append(self.at)
                self.at += 1
                yield BATCHES[given[-1] % 5]

        def state_dict(self):
            return {"at": self.at}

        def load_state_dict(self, state):
            self.at = state["at"]

    given, options = [], {"steps_per_epoch": 3, "checkpoint_dir": tmp_path, "resume": True}
    for epochs in (1, 3):
        toy.trainer().fit(Stateful(), epochs=epochs, **options)
    assert given == list(range(9))


def test_another_batch_size_begins_the_next_pass(tmp_path):
    options = {"steps_per_epoch": 2, "checkpoint_dir": tmp_path, "resume": True}
    for epochs, size in ((1, 3), (2, 1)):
        toy.trainer().fit(data.DataLoader(dataset := Counted(), size), epochs=epochs, **options)
    assert dataset.loaded == [0, 1]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="its random draws are those of torch 2.13")
def test_the_stored_checkpoint_from_inside_a_pass(tmp_path):
    """It is of `run_by_steps`, killed in its second epoch."""
    (tmp_path / "stored").mkdir()
    toy.copy_stored("checkpoint_4.pt", tmp_path / "stored")
    resumed, whole = (resumable.run_by_steps(tmp_path / n, "shuffled") for n in ("stored", "whole"))
    torch.testing.assert_close(resumed.history, whole.history, rtol=1e-4, atol=0)


def test_a_step_that_the_scaler_skips_is_made_up():
    trainer, spoiled = toy.trainer(precision="16-mixed"), (BATCHES[0][0] * math.nan, BATCHES[0][1])
    trainer.optimizer.register_step_post_hook(lambda *_: taken.append(1))
    taken = []
    trainer.fit([spoiled, *BATCHES], steps_per_epoch=8)
    assert trainer.steps == len(taken) == 8
    with pytest.raises(FloatingPointError, match="No gradient scale"):
        trainer.fit([spoiled], steps_per_epoch=8)


def test_bad_lengths():
    with pytest.raises(ValueError, match="steps_per_epoch"):
        toy.trainer().fit(BATCHES, steps_per_epoch=0)
    with pytest.raises(ValueError, match="generator is empty"):
        toy.trainer().fit(iter(BATCHES), steps_per_epoch=6)


class Yielding(data.DataLoader):
    def __iter__(self):
        yield from super().__iter__()


def test_validation_on_the_training_loader_leaves_its_place():
    loader = Yielding(toy.loader().dataset, 5, num_workers=1, persistent_workers=True)
    trainer, plain = toy.trainer(), toy.trainer()
    trainer.fit(loader, loader, 2, steps_per_epoch=2)
    toy.epoch_by_hand(plain, BATCHES[:4])
    assert_same_weights(trainer, plain)


def test_several_processes_refuse_a_wrapped_loader():
    class Wrapper:
        def __init__(self):
            self.loader = toy.loader()

        def __iter__(self):
            return iter(self.loader)

    with pytest.raises(ValueError, match="Pass that DataLoader itself"):
        Shards(Wrapper(), types.SimpleNamespace(count=2))
