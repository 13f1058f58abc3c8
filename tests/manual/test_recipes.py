"""The scripts of docs/recipes.md. `nox -s recipes` installs what they need."""

import json

import pytest
import sklearn.metrics as sk
import torch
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
