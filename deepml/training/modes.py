"""Train and eval mode. Always set through a module's own `train`, in which it may act."""

import contextlib
import weakref
from collections.abc import Iterator
from typing import Any

from torch import nn

# The mode that a user chose for a module in training, or None for the usual one. It is kept here
# because `eval()` wipes it from the model, and the model may outlive its Trainer.
_CHOSEN: weakref.WeakKeyDictionary[nn.Module, bool | None] = weakref.WeakKeyDictionary()


def set_modes(root: nn.Module, modes: dict[nn.Module, bool]) -> None:
    """Put these modules into these modes. All others keep theirs."""
    modes = {module: module.training for module in root.modules()} | modes
    for _, module in root.named_modules(remove_duplicate=False):
        if module.training != modes[module]:
            module.train(modes[module])


@contextlib.contextmanager
def put_back(root: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in root.modules()}
    try:
        yield
    finally:
        set_modes(root, modes)


def enter_train_mode(model: nn.Module) -> None:
    """Enter train mode. Frozen parts stay in eval mode, unless only we had put them there."""
    _note_choices(model)
    modes = {model: True}
    for module, parent in _with_parents(model):
        chosen = module.training or _CHOSEN.get(module)
        usual = _usual_mode(module, modes[parent]) if chosen is None else chosen
        modes[module] = usual or _learns(module)
    train_except(model, [module for module, trains in modes.items() if not trains])


def train_except(root: nn.Module, parts: list[nn.Module]) -> None:
    root.train()  # Its `train` may keep more parts in eval mode.
    set_modes(root, dict.fromkeys(parts, False))


def enter_eval_mode(model: nn.Module, optimizer: Any) -> None:
    """Enter eval mode. The optimizer goes first, since a layer may merge the weights it moves."""
    _note_choices(model)
    set_optimizer(optimizer, training=False)
    model.eval()


@contextlib.contextmanager
def in_train_mode(model: nn.Module) -> Iterator[None]:
    """Enter train mode for a while, to read or write weights that LoRA merges in eval mode."""
    with put_back(model):
        enter_train_mode(model)
        yield


def set_optimizer(optimizer: Any, training: bool) -> None:
    """Switch a schedule-free optimizer between the weights it trains and those to be scored."""
    if hasattr(optimizer, "train") and hasattr(optimizer, "eval"):
        (optimizer.train if training else optimizer.eval)()


def _note_choices(model: nn.Module) -> None:
    for module, parent in _with_parents(model) if model.training else ():
        # A dropout in eval mode along with its trainable siblings was not put there on purpose.
        in_eval = (each for each in parent.children() if not each.training)
        around = parent.training and not any(map(_learns, in_eval))
        is_usual = module.training == _usual_mode(module, around)
        _CHOSEN[module] = None if is_usual else module.training


def _usual_mode(module: nn.Module, around: bool) -> bool:
    return around if next(module.parameters(), None) is None else _learns(module)


def _learns(module: nn.Module) -> bool:
    return any(each.requires_grad for each in module.parameters())


def _with_parents(model: nn.Module) -> list[tuple[nn.Module, nn.Module]]:
    """Pair each module with its parent. The model is its own."""
    named = dict(model.named_modules())
    return [(module, named[name.rpartition(".")[0]]) for name, module in named.items()]
