"""Scripts rely on the flags in command_flags.txt, and on the choices after each colon."""

import argparse
from pathlib import Path

import pytest

from deepml.__main__ import main

PINS = Path(__file__).with_name("command_flags.txt").read_text().splitlines()
OPERANDS = {pin.split()[0]: pin.split()[1:] for pin in PINS if "--" not in pin}
NEEDS = {
    "nsd": ["--tolerance", "1"],
    "--missed": ["--metrics", "hd"],
    "--match-iou": ["--metrics", "lesion_f1"],
}


@pytest.fixture
def commands(monkeypatch):
    found = []

    def caught(parser, _):
        found.append(parser)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setattr(argparse.ArgumentParser, "parse_args", caught)
        main([])
    return found[0]._subparsers._group_actions[0].choices


def test_the_list_has_every_flag_and_whether_it_takes_a_value(commands):
    today = {
        (name, flag, action.nargs != 0)
        for name, parser in commands.items()
        for flag, action in parser._option_string_actions.items()
        if flag not in ("-h", "--help")
    }
    usages = [pin.partition(":")[0].split() for pin in PINS if "--" in pin]
    assert today == {(name, flag, bool(value)) for name, flag, *value in usages}


def test_each_command_needs_only_its_operands(commands):
    assert commands.keys() == OPERANDS.keys()
    for name, operands in OPERANDS.items():
        assert commands[name].parse_known_args(operands)[1] == []


@pytest.mark.parametrize("pin", [pin for pin in PINS if ":" in pin])
def test_choices_get_as_far_as_the_folders(pin, capsys):
    usage, _, choices = pin.partition(":")
    name, flag, _ = usage.split()
    for choice in choices.split():
        needed = NEEDS.get(choice) or NEEDS.get(flag, [])
        # A flag may stand between the operands.
        assert main([name, "no preds", flag, choice, *needed, "no truth"]) == 1
        assert "no truth is not there" in capsys.readouterr().err
