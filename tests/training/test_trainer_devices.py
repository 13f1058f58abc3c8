"""The Trainer's branches for accelerators and other systems, as far as a CPU can take them."""

import math

import pytest
import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.nn import functional

from deepml._batch import losses
from deepml.metrics import Accuracy
from deepml.training import epoch, forward, processes, stepping

WEIGHTS = torch.tensor([0.0, 1.0, 5.0])
CRITERIA = [nn.CrossEntropyLoss(), nn.CrossEntropyLoss(WEIGHTS)]


def with_void():
    """Four batches, of which the first and the third count for nothing."""
    inputs, target = toy.samples(16).tensors
    target[:4], target[8:12], target[5] = -100, -100, -100
    return inputs, target, list(zip(inputs.split(4), target.split(4), strict=True))


@pytest.mark.parametrize("wide", [torch.float64, torch.float32])
@pytest.mark.parametrize("criterion", CRITERIA)
def test_fit_and_evaluate_give_the_loss_and_gradient_of_all_the_data(
    as_on_an_accelerator, monkeypatch, criterion, wide
):
    for module in (losses, epoch):
        monkeypatch.setattr(module, "wide_float", lambda device: wide)
    inputs, target, loader = with_void()
    if criterion.weight is not None:
        target[:4] = 0  # A class of no weight: torch's gradient is NaN.
    plain = toy.trainer()
    wanted = functional.cross_entropy(plain.model(inputs), target, criterion.weight)
    wanted.backward()
    plain.optimizer.step()

    trainer = toy.trainer(criterion=criterion, gradient_accumulation_steps=4)
    assert trainer.evaluate(loader)["loss"] == pytest.approx(wanted.item())
    assert math.isnan(trainer.evaluate(loader[:1])["loss"])
    assert trainer.fit(loader)["train_loss"] == pytest.approx([wanted.item()])
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())


@pytest.mark.parametrize("phase", ["fit", "evaluate"])
@pytest.mark.parametrize("weights", [None, WEIGHTS])
def test_no_value_is_read_while_batches_come(monkeypatch, phase, weights):
    """A meta tensor has no values, and refuses to meet a tensor that was left on the CPU."""

    def loader():
        yield from ((inputs, target.float()) for inputs, target in with_void()[2])
        raise EOFError

    # These two read the weights before and after the batches.
    monkeypatch.setattr("deepml.training.stepping._is_finite", lambda tensor: True)
    monkeypatch.setattr("deepml.training.ema._sample", lambda model: {})
    options = {"gradient_accumulation_steps": 2, "gradient_clip_max_norm": 1, "ema_decay": 0.9}
    trainer = toy.trainer(
        toy.network().to("meta"), nn.CrossEntropyLoss(weights), device="meta", **options
    )
    with pytest.raises(EOFError):
        getattr(trainer, phase)(loader(), metrics={"acc": Accuracy(3, ignore_index=-100)})


def test_the_optimizers_state_follows_the_model_to_its_device(as_on_an_accelerator):
    trainer = toy.trainer()
    trainer.fit(toy.loader())
    trainer.model.double()  # As for a move, loading casts the state to the parameters' kind.
    trainer.fit([(inputs.double(), target) for inputs, target in toy.loader()])
    states = trainer.optimizer.state.values()
    assert {state["momentum_buffer"].dtype for state in states} == {torch.float64}


@pytest.mark.parametrize(
    ("device", "dtype", "waits"), [("mps", torch.float32, True), ("cuda", torch.float64, False)]
)
def test_how_a_batch_reaches_each_device(device, dtype, waits):
    class Travelling(torch.Tensor):
        def to(self, where, non_blocking=False):
            if isinstance(where, torch.dtype):
                return super().to(where)
            return self.dtype, not non_blocking

    batch = {"target": torch.ones(2, dtype=torch.float64).as_subclass(Travelling)}
    assert forward.to_device(batch, torch.device(device)) == {"target": (dtype, waits)}


def test_the_gradient_scaler_on_mps_needs_a_newer_torch(monkeypatch):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.7.1"))
    with pytest.raises(ValueError, match=r"MPS from torch 2\.8"):
        toy.trainer(device="mps", precision="16-mixed")
    assert not stepping.gradient_scaler(torch.device("mps"), enabled=False).is_enabled()
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.10.0"))
    assert stepping.gradient_scaler(torch.device("mps"), enabled=True).is_enabled()


@pytest.mark.parametrize(
    ("has_nccl", "started"),
    [(True, ("nccl", {"device_id": torch.device("cuda", 1)})), (False, ("gloo", {}))],
)
def test_the_backend_on_cuda(monkeypatch, has_nccl, started):
    calls = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(processes.atexit, "register", lambda *_: None)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "init_process_group", lambda name, **more: calls.append((name, more)))
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    monkeypatch.setattr(dist, "get_world_size", lambda: 2)
    processes.Processes(torch.device("cuda", 1))
    assert calls == [torch.device("cuda", 1), started]
