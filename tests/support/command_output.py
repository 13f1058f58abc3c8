"""Running the command in this process, and reading what it prints and writes."""

import base64
import io
import json
from html.parser import HTMLParser

import numpy as np
from PIL import Image

from deepml.__main__ import main


def printed(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr()


def as_json(capsys, *arguments):
    return json.loads(printed(capsys, *arguments, "--json").out)


def values(contents):
    return {key: each["value"] for key, each in contents["summary"].items()}


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)

    def pictures(self, title):
        """Each as an array of "#rrggbb"."""
        urls = [each["src"] for tag, each in self.tags if tag == "img" and each["alt"] == title]
        images = [Image.open(io.BytesIO(base64.b64decode(url.split(",")[1]))) for url in urls]
        return [np.apply_along_axis(lambda rgb: "#" + rgb.tobytes().hex(), 2, i) for i in images]
