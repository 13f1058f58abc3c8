"""`deepml score` and its peers, as whole processes on generated files. Needs Linux."""

import json
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from benchmarks import folder_peers, phantoms
from benchmarks.folder_peers import TOLERANCE, WORKERS
from benchmarks.timing import check_equal, print_table

STREETS = ["--protocol", "cityscapes"]
SCANS = ["--classes", "22", "--metrics", "hd95,nsd", "--tolerance", str(TOLERANCE)]
# What the system tells a parent about its child's peak starts at the parent's own size.
OURS = (
    "import sys; from deepml.__main__ import main; assert not main(); "
    "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0], file=sys.stderr)"
)


class Run(NamedTuple):
    seconds: float
    scores: dict
    megabytes: float | None = None


def street(seed):
    """Two 1024x2048 maps of Cityscapes' 34 ids, with some hundred winding regions each."""
    torch.manual_seed(seed)
    field = torch.randn(1, 34, 8, 16)
    for each in (field + 0.2 * torch.randn_like(field), field):
        fine = torch.nn.functional.interpolate(each, (1024, 2048), mode="bicubic")
        yield fine[0].max(0).indices.byte().numpy()


def write(root):
    import nibabel
    from PIL import Image

    for seed in range(10):
        for side, mask in zip(("pred", "truth"), street(seed), strict=True):
            Image.fromarray(mask).save(root / f"{side}{seed}.png")
    *observers, spacing = phantoms.head_and_neck()
    for side, volume in zip(("pred", "truth"), observers, strict=True):
        affine = np.diag([*spacing[::-1], 1])
        nibabel.Nifti1Image(volume.T, affine).to_filename(root / f"{side}.nii.gz")
    for side in ("pred", "truth"):
        for count in (1, 50, 500):
            (folder := root / f"streets{count}" / side).mkdir(parents=True)
            for n in range(count):
                name = f"city_000000_{n:06}_gtFine_labelIds.png"
                shutil.copy(root / f"{side}{n % 10}.png", folder / name)
        for count in (6, 30, 60):
            (folder := root / f"scans{count}" / side).mkdir(parents=True)
            for n in range(count):
                shutil.copy(root / f"{side}.nii.gz", folder / f"{n}.nii.gz")


def timed(*command):
    start = time.perf_counter()
    done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, check=True)
    return time.perf_counter() - start, json.loads(done.stdout), done.stderr


def ours(folder, options):
    arguments = folder / "pred", folder / "truth", *options, "--workers", WORKERS, "--json"
    taken, found, peak = timed("-c", OURS, "score", *arguments)
    scores = {key: each["value"] for key, each in found["summary"].items()}
    return Run(taken, scores, int(peak) / 1000)


def peer(name, folder):
    return Run(*timed(folder_peers.__file__, name, folder / "pred", folder / "truth")[:2])


def run():
    with tempfile.TemporaryDirectory() as name:
        write(root := Path(name))
        ours(root / "streets1", STREETS), ours(root / "scans6", SCANS)  # Compiles the loops.
        streets = {count: ours(root / f"streets{count}", STREETS) for count in (1, 50, 500)}
        scans = {count: ours(root / f"scans{count}", SCANS) for count in (6, 30, 60)}
        decoding = peer("decoding", root / "streets500")
        official = peer("cityscapesscripts", root / "streets500")
        script = peer("surface_distance", root / "scans30")
    for own, other in ((streets[500], official), (scans[30], script)):
        for key, value in other.scores.items():
            check_equal({"ours": own.scores[key], "theirs": value})
    runs = {
        "One pair of 1024x2048 PNG files: the start-up": streets[1],
        "500 pairs": streets[500],
        "The same files, only decoded by Pillow": decoding,
        "The same, by cityscapesscripts": official,
        "30 scans of 512x512x156 with 21 organs, with HD95 and surface Dice": scans[30],
        "The same, by a script on surface-distance": script,
    }
    rows = [[title, f"{each.seconds:.1f}"] for title, each in runs.items()]
    print_table("Folders of masks", ["Process", "Seconds"], rows)
    peaks = {
        "50 and 500 pairs": (streets[50], streets[500]),
        "6 and 60 scans": (scans[6], scans[60]),
    }
    rows = [[title, *(f"{each.megabytes:.0f}" for each in both)] for title, both in peaks.items()]
    print_table("Their peak MB", ["Cases", "Few", "Ten times as many"], rows)
