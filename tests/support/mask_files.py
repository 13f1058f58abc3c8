"""Writing masks as the field's libraries do, for the tests of `deepml score`."""

import nibabel
import numpy as np
import SimpleITK
import tifffile
from PIL import Image

from deepml.__main__ import main

AFFINE = np.array([[0.8, 0, 0, -30], [0, 1.1, 0, 12.5], [0, 0, 2.5, 400], [0, 0, 0, 1]])


def blobs(shape, labels, seed, block=3):
    coarse = np.random.default_rng(seed).choice(labels, [-(-side // block) for side in shape])
    return np.kron(coarse, np.ones([block] * len(shape), int))[tuple(map(slice, shape))]


def pair_of(shape, labels, seed=0):
    """A prediction and a truth, which agree in about two voxels of three."""
    truth, other = (blobs(shape, labels, [seed, side]).astype(np.uint8) for side in (0, 1))
    return np.where(blobs(shape, [0, 1], [seed, 2], block=2), truth, other), truth


def save(path, array, affine=AFFINE):
    """By the suffix. A volume is indexed (x, y, z)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lower = path.with_name(path.name.lower())
    if lower.name.endswith((".nii", ".nii.gz")):
        nibabel.Nifti1Image(array, affine, dtype=array.dtype).to_filename(lower)
    elif lower.suffix in (".nrrd", ".nhdr", ".mha", ".mhd"):
        image, lps = SimpleITK.GetImageFromArray(array.T), np.diag([-1, -1, 1, 1]) @ affine
        spacing = np.linalg.norm(lps[:3, :3], axis=0)
        image.SetSpacing(spacing)
        image.SetDirection((lps[:3, :3] / spacing).ravel())
        image.SetOrigin(lps[:3, 3])
        SimpleITK.WriteImage(image, lower, useCompression=True)
    elif lower.suffix == ".npy":
        np.save(lower, array)
    elif lower.suffix in (".tif", ".tiff"):
        tifffile.imwrite(lower, array)
    else:
        Image.fromarray(array).save(lower)
    lower.rename(path)


def save_with_palette(path, indices, colours, **options):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.uint8(colours).tobytes())
    image.save(path, **options)


def folders(root, cases, suffix=".png"):
    """`cases` maps a name to its prediction and truth."""
    for name, masks in cases.items():
        for side, mask in zip(("pred", "truth"), masks, strict=True):
            save(root / side / f"{name}{suffix}", np.asarray(mask, np.uint8))
    return root / "pred", root / "truth"


def counts(report):
    return [(row["tp"], row["fp"], row["fn"]) for row in report.cases()]


def counted(pred, truth, labels):
    """What `counts` should give for one case."""
    sides = [(pred == label, truth == label) for label in labels]
    return [((p & t).sum(), (p & ~t).sum(), (~p & t).sum()) for p, t in sides]


def refusal(capfd, *arguments):
    """What the command says as it fails."""
    assert main(list(map(str, arguments))) == 1
    printed = capfd.readouterr()
    assert printed.out == ""
    assert printed.err.count("deepml: error: ") == 1
    return printed.err
