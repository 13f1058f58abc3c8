"""The command line. Each command adds its own parser, and imports torch only once it runs."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence

from deepml._command import check, score, table
from deepml._command.console import show_warning, tell

_INTERRUPTED = 130


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="deepml", description="Exact scores, with error bars.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add in (score.add, table.add_compare, table.add_table, check.add):
        add(commands)
    options = vars(parser.parse_args(arguments))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console can show every name.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            return options.pop("run")(**options)
    except BrokenPipeError:  # As after `| head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (ValueError, OSError, ImportError, MemoryError) as error:
        tell(f"deepml: error: {str(error) or 'out of memory. Try --workers 1.'}")
        return 1
    except KeyboardInterrupt:
        return _INTERRUPTED
