import errno
import os
import shutil
from functools import partial

import numpy as np
import pytest
import resumable
import torch
import toy
from toy import Scripted

from deepml import _files


def load(path):
    return torch.load(path, weights_only=True)


@pytest.mark.parametrize("workers", [False, True])
def test_loaders_with_their_own_random_state(tmp_path, workers):
    def run(name, epochs):
        own = {"generator": torch.Generator().manual_seed(1)}
        options = {"num_workers": 1, "persistent_workers": True} if workers else own
        resumable.run(tmp_path / name, epochs, ema_decay=None, **options)

    run("parts", 2)
    run("parts", 4)
    run("whole", 4)
    resumable.assert_same_run(tmp_path / "parts", tmp_path / "whole")


def test_best_is_kept_and_a_stopped_run_stays_stopped(tmp_path):
    def fit(*scores):
        options = {
            "monitor": "val_score",
            "patience": 2,
            "checkpoint_dir": tmp_path,
            "resume": True,
        }
        metrics = {"score": Scripted(*scores)}
        return toy.trainer().fit(toy.loader(), toy.loader(5), 9, val_metrics=metrics, **options)

    assert fit(1, 3, 3, 2)["val_score"] == fit()["val_score"] == [1, 3, 3, 2]
    twice = toy.trainer()
    twice.fit(toy.loader(), epochs=2)
    torch.testing.assert_close(load(tmp_path / "best.pt")["model"], twice.model.state_dict())
    with pytest.raises(ValueError, match="monitors 'val_score'"):
        toy.trainer().fit(toy.loader(), checkpoint_dir=tmp_path, resume=True)


def test_resuming_writes_a_best_file_that_a_kill_prevented(tmp_path):
    history = toy.trainer().fit(toy.loader(), checkpoint_dir=tmp_path)
    (tmp_path / "best.pt").unlink()
    toy.trainer().fit(toy.loader(), checkpoint_dir=tmp_path, resume=True)
    assert load(tmp_path / "best.pt")["history"] == history


def test_a_compiled_model_saves_for_the_plain_one_and_resumes(tmp_path):
    def compiled():
        model = toy.network()
        model[0] = torch.compile(model[0], backend="eager")
        return toy.trainer(torch.compile(model, backend="eager"))

    compiled().fit(toy.loader(), checkpoint_dir=tmp_path)
    compiled().fit(toy.loader(), epochs=2, checkpoint_dir=tmp_path, resume=True)
    plain = toy.trainer()
    plain.fit(toy.loader(), epochs=2)
    torch.testing.assert_close(load(tmp_path / "last.pt")["model"], plain.model.state_dict())


def test_a_full_disk_keeps_the_previous_checkpoint(tmp_path, monkeypatch):
    def half_written(contents, file):
        file.write(b"PK")
        raise OSError(errno.ENOSPC, "No space left on device")

    trainer = toy.trainer()
    trainer.fit(toy.loader(), checkpoint_dir=tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with monkeypatch.context() as patch:
        patch.setattr(torch, "save", half_written)
        with pytest.raises(OSError, match=r"last\.pt.*No space"):
            trainer.fit(toy.loader(), checkpoint_dir=tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    trainer.fit(toy.loader(), checkpoint_dir=tmp_path)
    assert len(load(tmp_path / "last.pt")["history"]["lr"]) == 3


def test_a_run_knows_its_file_by_the_contents(tmp_path):
    trainer = toy.trainer()
    trainer.fit(toy.loader(), checkpoint_dir=tmp_path)
    shutil.copyfile(tmp_path / "last.pt", tmp_path / "copy").replace(tmp_path / "last.pt")
    os.utime(tmp_path / "last.pt", (1, 1))
    trainer.fit(toy.loader(), checkpoint_dir=tmp_path)
    assert len(load(tmp_path / "last.pt")["history"]["lr"]) == 2


def test_a_file_that_another_program_holds_is_waited_for_and_never_lost(tmp_path, monkeypatch):
    replace, refusals = os.replace, [2]

    def as_on_windows(source, target):
        refusals[0] -= 1
        if refusals[0] >= 0 and target.name == "last.pt":
            raise PermissionError(errno.EACCES, "Access is denied")
        replace(source, target)

    def fit(epochs):
        toy.trainer().fit(toy.loader(), epochs=epochs, checkpoint_dir=tmp_path, resume=True)

    monkeypatch.setattr(os, "replace", as_on_windows)
    fit(1)
    monkeypatch.setattr(_files, "_SECONDS_TO_RETRY", 0.1)
    refusals[0] = 99
    with pytest.raises(PermissionError, match=r"kept as .*\.partial"):
        fit(2)
    refusals[0] = 0
    fit(1)
    (kept,) = tmp_path.glob(".*.partial")
    assert len(load(kept)["history"]["lr"]) == 2
    fit(2)
    assert sorted(os.listdir(tmp_path)) == ["best.pt", "last.pt"]


def flip_a_weight(path):
    whole, weight = path.read_bytes(), load(path)["model"]["0.weight"].numpy().tobytes()
    path.write_bytes(whole.replace(weight, weight[::-1]))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:900]), "damaged"),
        (lambda path: path.write_bytes(b""), "damaged"),
        (flip_a_weight, "damaged"),
        (lambda path: torch.save(toy.network(), path), "not a deepml checkpoint"),
        (lambda path: torch.save(toy.network().state_dict(), path), "not a deepml checkpoint"),
        (lambda path: torch.save(load(path) | {"version": 99}, path), "version 99"),
        (lambda path: torch.save(load(path) | {"model": {}}, path), "another model"),
    ],
)
def test_a_bad_file_gets_a_clear_error_and_stays(tmp_path, damage, message):
    toy.trainer().fit(toy.loader(), checkpoint_dir=tmp_path)
    damage(tmp_path / "last.pt")
    before = (tmp_path / "last.pt").read_bytes()
    with pytest.raises(ValueError, match=message):
        toy.trainer().fit(toy.loader(), epochs=2, checkpoint_dir=tmp_path, resume=True)
    assert (tmp_path / "last.pt").read_bytes() == before


def test_resuming_needs_the_same_kind_of_scheduler(tmp_path):
    steps = partial(torch.optim.lr_scheduler.MultiStepLR, milestones=np.array([1, 3]))
    for epochs in (1, 2):
        trainer = toy.trainer(lr=1, scheduler=steps)
        trainer.fit(toy.loader(), epochs=epochs, checkpoint_dir=tmp_path, resume=True)
    assert trainer.history["lr"] == [1, 0.1]
    with pytest.raises(ValueError, match="MultiStepLR"):
        toy.trainer().fit(toy.loader(), checkpoint_dir=tmp_path, resume=True)


def test_another_run_is_not_overwritten(tmp_path):
    def start_a_rival(model, batch):
        if not (tmp_path / "last.pt").exists():
            toy.trainer().fit(toy.loader(), epochs=2, checkpoint_dir=tmp_path)
        return model(batch[0]), batch[1]

    for trainer in (toy.trainer(predict=start_a_rival), toy.trainer()):
        with pytest.raises(FileExistsError, match="resume=True"):
            trainer.fit(toy.loader(), checkpoint_dir=tmp_path)
    (tmp_path / "last.pt").unlink()
    with pytest.raises(FileExistsError, match="another run"):
        toy.trainer().fit(toy.loader(), checkpoint_dir=tmp_path, resume=True)
    assert len(load(tmp_path / "best.pt")["history"]["lr"]) == 2
