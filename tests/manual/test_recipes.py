"""The scripts of docs/recipes.md. `nox -s recipes` installs what they need."""

import json

import pytest
import sklearn.metrics as sk
import torch
import toy
from launching import torchrun
from project import ROOT, blocks
from torch.nn import functional

LIGHTNING, TRANSFORMERS, ACCELERATE = blocks(ROOT / "docs/recipes.md", "python")

COUNTING = """
import json, sys

def counted(loader, gather=lambda pair: pair, **options):
    other = ClassificationReport(3, **options)
    for inputs, labels in loader:
        other.update(*gather((alone(inputs).detach(), labels)))
    return other.to_dict()["samples"]

prepared, gather = accelerator.prepare(DataLoader(data, 16)), accelerator.gather_for_metrics
found = {
    "samples": [
        report.to_dict()["samples"],
        counted(prepared),
        counted(prepared, gather),
        counted(prepared, gather, sync_on_compute=False),
    ],
    "mistakes": sorted(mistake.id for mistake in report.mistakes(999)),
    "wrong": (alone(data[:][0]).argmax(1) != data[:][1]).nonzero()[:, 0].tolist(),
}
with open(f"{sys.argv[1]}/rank{accelerator.process_index}.json", "w") as file:
    json.dump(found, file)
accelerator.end_training()
"""


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def names_after(script):
        exec(script, names := {"__name__": "recipe"})
        return names

    return names_after


def test_lightning(run):
    names = run(LIGHTNING)
    images, masks = names["data"].tensors
    pair = masks.flatten(), names["model"].net(images).argmax(1).flatten()
    wanted = sk.jaccard_score(*pair, average="macro"), sk.accuracy_score(*pair)
    assert tuple(names["scores"].values()) == pytest.approx(wanted)


def test_a_converted_lightning_module_logs_the_same_on_two_processes(tmp_path):
    codes, output = torchrun(tmp_path, [2], script=ROOT / "tests/support/lightning_job.py")
    assert codes == [0], output
    for rank in range(2):
        (before, wanted), (after, logged) = torch.load(tmp_path / f"rank{rank}.pt")
        assert (before, after) == (0, 9)
        assert {"train_MulticlassF1Score_epoch", "multiclassrecall_eel"} <= logged[-1].keys()
        torch.testing.assert_close(logged, wanted)


def test_transformers(run):
    names = run(TRANSFORMERS)
    tokens = names["tokens"]
    logits, following = names["model"](tokens).logits[:, :-1], tokens[:, 1:]
    logits, following = logits[following != 0], following[following != 0]
    perplexity = functional.cross_entropy(logits, following).exp().item()
    assert names["scores"]["eval_perplexity"] == pytest.approx(perplexity, rel=1e-5)
    accuracy = sk.accuracy_score(following, torch.argmax(logits, 1))
    assert names["scores"]["eval_accuracy"] == pytest.approx(accuracy)


def test_accelerate_and_its_traps_on_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    (tmp_path / "recipe.py").write_text(ACCELERATE + COUNTING)
    codes, output = torchrun(tmp_path, [2], script=tmp_path / "recipe.py")
    assert codes == [0], output
    for rank in range(2):
        found = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert found["samples"] == [101, 128, 202, 101]
        assert found["mistakes"] == found["wrong"]


@pytest.mark.parametrize("name", ["linear", "cosine", "polynomial", "warmup_stable_decay"])
def test_the_trainer_with_the_schedules_of_transformers(name):
    get_scheduler = pytest.importorskip("transformers").get_scheduler

    def make(optimizer, steps):
        phases = {"num_decay_steps": 4} if name == "warmup_stable_decay" else {}
        return get_scheduler(name, optimizer, 3, steps, phases)

    with pytest.raises(ValueError, match="learning rate of 0"):
        toy.trainer(scheduler=lambda optimizer: make(optimizer, 20)).fit(toy.loader(), epochs=4)
    options = {"gradient_accumulation_steps": 5, "lr_scheduler_step_policy": "step"}
    trainer = toy.trainer(scheduler=lambda optimizer: make(optimizer, 50), **options)
    with pytest.raises(ValueError, match="spans 50 steps"):
        trainer.fit(toy.loader(), epochs=10)
    trainer, wanted = toy.trainer(**options), make(toy.trainer().optimizer, 10).lr_lambdas[0]
    trainer.lr_scheduler = make
    rates = trainer.fit(toy.loader(), epochs=10)["lr"]
    assert rates == pytest.approx([0.1 * wanted(step) for step in range(10)])
