"""Where the project's files are, and the code blocks of its pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
STORED = ROOT / "tests/stored"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.S | re.M)
