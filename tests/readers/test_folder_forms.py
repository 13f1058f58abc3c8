"""Masks as people really save them give what clean ones give."""

import json
import os
import struct
import threading
import unicodedata
import zlib

import imagecodecs
import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from mask_files import AFFINE, counted, counts, folders, pair_of, save, save_with_palette
from PIL import Image

from deepml._readers import masks
from deepml._readers.loading import read_ahead
from deepml._warnings import DeepmlWarning
from deepml.metrics import AverageSurfaceDistance
from deepml.reports import score_folders

LABELS = [0, 1, 2, 5]
COLOURS = np.uint8([[0, 0, 0], [128, 0, 0], [0, 128, 0], [9, 9, 200], [0, 9, 9], [128, 128, 128]])
PRED, TRUTH = pair_of((13, 17), LABELS)
VOLUMES = pair_of((9, 11, 7), LABELS)


def channels(mask, count, alpha=False):
    return np.dstack([mask] * count + [np.full_like(mask, np.iinfo(mask.dtype).max)] * alpha)


def interlaced(path, mask):
    """By the PNG standard, since none of the libraries writes it."""
    steps = [(0, 0, 8, 8), (0, 4, 8, 8), (4, 0, 8, 4), (0, 2, 4, 4), (2, 0, 4, 2), (0, 1, 2, 2)]
    rows = [row for y, x, dy, dx in [*steps, (1, 0, 2, 1)] for row in mask[y::dy, x::dx]]
    header = b"IHDR" + struct.pack(">II5B", *mask.shape[::-1], 8, 0, 0, 0, 1)
    data = b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for row in rows))
    chunks = (
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, data, b"IEND")
    )
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(chunks))


def slice_by_slice(path, volume):
    for plane in volume:
        tifffile.imwrite(path, plane, append=True)


def pillow_stack(path, volume):
    first, *others = map(Image.fromarray, volume)
    first.save(path, save_all=True, append_images=others, compression="tiff_lzw")


def stretched(path, volume):
    """Floats under the header of a uint8 truth, which nibabel scales to 0 to 255."""
    nibabel.Nifti1Image(volume.astype(float), AFFINE, dtype=np.uint8).to_filename(path)
    assert nibabel.load(path).dataobj.slope != 1


def turned(codes, affine=AFFINE):
    def write(path, volume):
        start, end = nibabel.io_orientation(affine), nibabel.orientations.axcodes2ornt(codes)
        turn = nibabel.orientations.ornt_transform(start, end)
        image = nibabel.Nifti1Image(volume, affine).as_reoriented(turn)
        save(path, np.asarray(image.dataobj), image.affine)

    return write


PICTURES = {
    "grey.png": save,
    "upper.PNG": save,
    "grey.bmp": save,
    "grey.gif": save,
    "grey.TIF": save,
    "bytes.npy": save,
    "palette.png": lambda p, m: save_with_palette(p, m, COLOURS),
    "palette.bmp": lambda p, m: save_with_palette(p, m, COLOURS),
    "palette.gif": lambda p, m: save_with_palette(p, m, COLOURS, optimize=False),
    "palette.tiff": lambda p, m: save_with_palette(p, m, COLOURS),
    "black-palette.png": lambda p, m: save_with_palette(p, m, np.zeros((6, 3))),
    "shown-in-grey.png": lambda p, m: save_with_palette(p, m, np.arange(0, 256, 51).repeat(3)),
    "shrunk.png": lambda p, m: save_with_palette(
        p, 3 - np.searchsorted(LABELS, m), np.repeat(LABELS[::-1], 3)
    ),
    "16-bit.png": lambda p, m: save(p, m.astype(np.uint16)),
    "16-bit-rgb.png": lambda p, m: p.write_bytes(
        imagecodecs.png_encode(channels(m.astype("u2"), 3))
    ),
    "interlaced.png": interlaced,
    "see-through.png": lambda p, m: Image.fromarray(m).save(p, transparency=0),
    "rgb.png": lambda p, m: save(p, channels(m, 3)),
    "rgba.png": lambda p, m: save(p, channels(m, 3, alpha=True)),
    "grey-alpha.png": lambda p, m: save(p, channels(m, 1, alpha=True)),
    "rgb.bmp": lambda p, m: save(p, channels(m, 3)),
    "rgb.tif": lambda p, m: Image.fromarray(channels(m, 3)).save(p),
    "planes.tif": lambda p, m: tifffile.imwrite(
        p, np.stack([m] * 3), photometric="rgb", planarconfig="separate", metadata=None
    ),
    "lzw.tif": lambda p, m: Image.fromarray(m).save(p, compression="tiff_lzw"),
    "int64.tif": lambda p, m: save(p, m.astype(np.int64)),
    "float.tif": lambda p, m: save(p, m.astype(np.float32)),
    "half.npy": lambda p, m: save(p, m.astype(np.float16)),
    "almost-whole.npy": lambda p, m: save(p, m * (1 - 1e-7)),
    "big-endian.npy": lambda p, m: save(p, m.astype(">i4")),
    "fortran.npy": lambda p, m: save(p, np.asfortranarray(m, np.float64)),
    "trailing.npy": lambda p, m: save(p, m[..., None, None]),
    "leading.npy": lambda p, m: save(p, m[None]),
    "flat.nii": save,
    "one-slice.nii.gz": lambda p, m: save(p, m[..., None]),
    "flat.mha": lambda p, m: SimpleITK.WriteImage(SimpleITK.GetImageFromArray(m), p),
}
SHEAR = np.array([[0, 3e-4, 0, 1e-3], [0, 0, -2e-4, 0], [1e-4, 0, 0, -2e-3], [0, 0, 0, 0]])
STACKS = {
    **dict.fromkeys(["a.nii", "a.NII.GZ", "a.Nii.gz", "a.nrrd", "a.NRRD", "a.nhdr"], save),
    **dict.fromkeys(["a.mha", "a.MHA", "a.mhd", "a.npy", "a.tif"], save),
    "from-itk.npy": lambda p, m: save(p, m.T),
    "slices.tif": lambda p, m: slice_by_slice(p, m.T),
    "pillow.tif": lambda p, m: pillow_stack(p, m.T),
    "float.nii.gz": lambda p, m: save(p, m.astype(np.float32)),
    "int16.mha": lambda p, m: save(p, m.astype(np.int16)),
    "scaled.nii.gz": stretched,
    "second.nii.gz": lambda p, m: nibabel.Nifti2Image(m, AFFINE).to_filename(p),
    "trailing.nii.gz": lambda p, m: save(p, m[..., None, None]),
    "trailing.nrrd": lambda p, m: (
        save(p, m),
        SimpleITK.WriteImage(SimpleITK.JoinSeries([SimpleITK.ReadImage(p)]), p),
    ),
    "unplaced.nii.gz": lambda p, m: save(p, m, None),
    "lps.nii.gz": turned("LPS"),
    "sal.nii.gz": turned("SAL"),
    "pir.nrrd": turned("PIR"),
    "sheared.nii.gz": lambda p, m: save(p, m, AFFINE + SHEAR),
    "sheared.mha": lambda p, m: save(p, m, AFFINE + SHEAR),
}


def written(root, form, write, pair, side, clean):
    """One side in the given form, and the other clean."""
    for name, mask in zip(("pred", "truth"), pair, strict=True):
        (root / name).mkdir()
        suffix = form[form.index(".") :] if name == side else clean
        (write if name == side else save)(root / name / f"a{suffix}", mask)
    return root / "pred", root / "truth"


@pytest.mark.parametrize("side", ["pred", "truth"])
@pytest.mark.parametrize("form", PICTURES)
def test_forms_of_a_picture(form, side, tmp_path):
    both = written(tmp_path, form, PICTURES[form], (PRED, TRUTH), side, ".png")
    assert counts(score_folders(*both)) == counted(PRED, TRUTH, LABELS)
    assert counts(score_folders(*both, classes=6)) == counted(PRED, TRUTH, range(6))


@pytest.mark.parametrize("side", ["pred", "truth"])
@pytest.mark.parametrize("form", STACKS)
def test_forms_of_a_volume(form, side, tmp_path):
    both = written(tmp_path, form, STACKS[form], VOLUMES, side, ".nii.gz")
    report = score_folders(*both, classes=6, metrics="assd")
    assert counts(report) == counted(*VOLUMES, range(6))
    has_spacing = side == "pred" or not form.endswith((".npy", ".tif", "unplaced.nii.gz"))
    metric = AverageSurfaceDistance(6, spacing=np.diag(AFFINE)[:3] if has_spacing else 1)
    expected = metric(*(volume[None, None] for volume in VOLUMES))
    assert report.compute()["assd"].item() == pytest.approx(expected.item(), rel=1e-5)


def test_an_oblique_scan_that_is_turned_and_whose_header_is_rounded(tmp_path):
    pred, truth = pair_of((400, 5, 4), LABELS)
    tilt = nibabel.affines.from_matvec(nibabel.eulerangles.euler2mat(0.4, 0.2, -0.3))
    affine = (
        tilt
        @ np.diag([0.9765625, 0.9765625, 3, 1])
        @ nibabel.affines.from_matvec(np.eye(3), [7] * 3)
    )
    save(tmp_path / "truth/a.nii.gz", truth, affine)
    turned("LSP", affine)(path := tmp_path / "pred/a.nii.gz", pred)
    image = nibabel.load(path)
    save(path, np.asarray(image.dataobj), image.affine.round(3))
    assert counts(score_folders(path.parent, tmp_path / "truth")) == counted(pred, truth, LABELS)


@pytest.mark.parametrize("shape", [(7, 7, 7), (7, 8, 5)])
def test_a_nifti_without_an_affine_beside_a_file_of_itk(shape, tmp_path):
    a, b = pair_of(shape, LABELS)
    save(tmp_path / "a/x.nii", a, None), save(tmp_path / "b/x.nrrd", b)
    assert counts(score_folders(tmp_path / "a", tmp_path / "b")) == counted(a, b, LABELS)
    assert counts(score_folders(tmp_path / "b", tmp_path / "a")) == counted(b, a, LABELS)


def test_a_header_in_metres(tmp_path):
    both = folders(tmp_path, {"a": VOLUMES}, ".nii")
    in_mm = score_folders(*both, metrics="assd").compute()["assd"].item()
    image = nibabel.Nifti1Image(VOLUMES[1], np.diag([1e-3] * 3 + [1]) @ AFFINE)
    image.header.set_xyzt_units("meter")
    image.to_filename(both[1] / "a.nii")
    assert score_folders(*both, metrics="assd").compute()["assd"] == pytest.approx(in_mm)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_stack_of_three_slices_is_no_colour_mask(tmp_path):
    pred, truth = pair_of((3, 8, 9), LABELS)
    both = folders(tmp_path, {"a": (pred, truth)}, ".tif")
    assert counts(score_folders(*both)) == counted(pred, truth, LABELS)


WHITE = {
    "255.png": lambda p, m: save(p, m * 255),
    "255.gif": lambda p, m: save(p, m * 255),
    "255-rgb.png": lambda p, m: save(p, channels(m * 255, 3)),
    "255.npy": lambda p, m: save(p, m * 255.0),
    "65535.png": lambda p, m: save(p, m * np.uint16(65535)),
    **dict.fromkeys(["1-bit.png", "1-bit.bmp", "1-bit.gif"], lambda p, m: save(p, m > 0)),
    "two-colours.bmp": lambda p, m: save_with_palette(p, m, [[0] * 3, [255] * 3]),
    "1-bit.tif": lambda p, m: Image.fromarray(m > 0).save(p),
    "bool.npy": lambda p, m: save(p, m > 0),
}


@pytest.mark.parametrize("side", ["pred", "truth"])
@pytest.mark.parametrize("form", WHITE)
def test_forms_of_a_binary_mask(form, side, tmp_path):
    pair = pair_of((13, 17), [0, 1])
    both = written(tmp_path, form, WHITE[form], pair, side, ".png")
    for options in ({}, {"classes": 1}):
        assert counts(score_folders(*both, **options)) == counted(*pair, [1])
    for options in ({"classes": 2}, labels_file(tmp_path, {"background": 0, "vessel": 255})):
        assert counts(score_folders(*both, **options)) == counted(*pair, [0, 1])


def test_white_predictions_beside_a_void_of_255(tmp_path):
    both = folders(tmp_path, {"a": ([[255, 255, 0, 255]], [[1, 0, 1, 255]])})
    assert counts(score_folders(*both, ignore=255)) == [(1, 1, 1)]
    assert counts(score_folders(*both, classes=2, ignore=255)) == [(0, 1, 1), (1, 1, 1)]
    with pytest.warns(DeepmlWarning, match="255 is scored as one of 3 classes.*--ignore 255"):
        assert score_folders(*both).class_names == ("0", "1", "255")


@pytest.mark.parametrize("void", [-100, -1, 2, 3, 255, 9999])
def test_any_void(void, tmp_path):
    truth = np.where(TRUTH == 2, np.int16(void), TRUTH)
    pred = np.where(PRED == 2, np.int16(void), PRED)  # These are misses.
    save(tmp_path / "pred/a.npy", pred), save(tmp_path / "truth/a.npy", truth)
    report = score_folders(tmp_path / "pred", tmp_path / "truth", ignore=void)
    assert report.class_names == ("0", "1", "5")
    assert counts(report) == counted(pred[truth != void], truth[truth != void], [0, 1, 5])


def test_more_classes_than_a_byte_holds(tmp_path):
    truth = np.arange(600, dtype=np.uint16).reshape(20, 30)
    pred = np.where(truth % 7, truth, 299)
    save(tmp_path / "pred/a.png", pred), save(tmp_path / "truth/a.png", truth)
    report = score_folders(tmp_path / "pred", tmp_path / "truth", classes=600)
    assert counts(report) == counted(pred, truth, range(600))


def labels_file(root, labels):
    (root / "dataset.json").write_text(json.dumps({"labels": labels}))
    return {"labels": root / "dataset.json"}


@pytest.mark.parametrize(
    "write",
    [
        lambda p, m: save(p, COLOURS[m]),
        lambda p, m: save(p, np.dstack([COLOURS[m], np.full_like(m, 255)])),
        lambda p, m: save_with_palette(p, 5 - m, COLOURS[::-1]),
        lambda p, m: save(p, np.searchsorted(LABELS, m).astype(np.uint8)),
    ],
    ids=["rgb", "rgba", "palette", "places in the list"],
)
def test_colours_from_the_labels_file(write, tmp_path):
    both = written(tmp_path, "a.png", write, (PRED, TRUTH), "pred", ".png")
    save(both[1] / "a.png", COLOURS[TRUTH])
    labels = {f"class {n}": "#" + COLOURS[n].tobytes().hex().upper() for n in LABELS}
    report = score_folders(*both, **labels_file(tmp_path, labels))
    assert counts(report) == counted(PRED, TRUTH, LABELS)


NAMED = {"background": 0, "Leber ü": 1, "b": 2, "c": 5}


@pytest.mark.parametrize(
    "text",
    [
        json.dumps({"labels": NAMED}).encode(),
        json.dumps({"labels": NAMED}, indent=1, ensure_ascii=False)
        .replace("\n", "\r\n")
        .encode("utf-8-sig"),
        json.dumps({"labels": NAMED}, ensure_ascii=False).encode("utf-16"),
        json.dumps({"labels": {name: str(value) for name, value in NAMED.items()}}).encode(),
        json.dumps({"labels": {name: [float(value)] for name, value in NAMED.items()}}).encode(),
        json.dumps({"labels": {value: name for name, value in NAMED.items()}}).encode(),
        json.dumps({"labels": {"c": 5, "Leber ü": 1, "background": 0, "b": 2}}).encode(),
        json.dumps({"labels": {"Leber ü": 1, "b": 2, "c": 5}}).encode(),
    ],
    ids=["clean", "bom crlf", "utf-16", "text", "lists", "first nnU-Net", "shuffled", "unnamed"],
)
def test_forms_of_the_labels_file(text, tmp_path):
    (tmp_path / "dataset.json").write_bytes(text)
    report = score_folders(
        *folders(tmp_path, {"a": (PRED, TRUTH)}), labels=tmp_path / "dataset.json"
    )
    expected = counted(PRED, TRUTH, LABELS)
    assert (report.class_names, counts(report)) == (tuple(NAMED), expected)
    dice = [2 * tp / (2 * tp + fp + fn) for tp, fp, fn in expected]
    assert report.compute()["case_dice"] == pytest.approx(np.mean(dice[1:]))


def test_regions_and_their_void(tmp_path):
    both = folders(tmp_path, {"a": ([[1, 2, 0, 2, 5, 1]], [[2, 2, 1, 5, 2, 0]])})
    labels = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 5}
    report = score_folders(*both, **labels_file(tmp_path, labels))
    assert (report.class_names, counts(report)) == (("whole", "core"), [(2, 1, 2), (1, 0, 2)])


def test_subfolders_odd_names_and_files_that_are_no_masks(tmp_path):
    names = ["a", "site 1/a", "site 2/deep/Müller, é", "v1.2"]
    pred, truth = folders(tmp_path, dict.fromkeys(names, (PRED, TRUTH)))
    accented = pred / f"{names[2]}.png"
    accented.rename(unicodedata.normalize("NFD", str(accented)))
    for junk in ["._a.png", "Thumbs.db", "dataset.json", "a.npz", "a.pkl", "a.jpg", ".cache/b.png"]:
        for side in (pred, truth):
            (side / junk).parent.mkdir(exist_ok=True)
            (side / junk).write_text("junk")
    (truth / "site 1/loop").symlink_to(truth)
    (pred / "site 1").rename(tmp_path / "elsewhere")
    (pred / "site 1").symlink_to(tmp_path / "elsewhere")
    report = score_folders(pred, truth)
    assert [row["id"] for row in report.cases()[:: len(LABELS)]] == names
    assert counts(report) == counted(PRED, TRUTH, LABELS) * len(names)


def test_a_name_that_is_no_unicode(tmp_path):
    both = folders(tmp_path, {os.fsdecode(b"caf\xe9"): (PRED, TRUTH)})
    assert score_folders(*both).worst()[0][0] == "caf\\xe9"


@pytest.mark.parametrize(("pattern", "first"), [(r"p\d_\d+", "p1_07"), (r"(p\d)_0(\d)", "p1_7")])
def test_patterns_for_ids_and_groups(pattern, first, tmp_path):
    for name in ("p1_07", "p1_08", "p2_07"):
        save(tmp_path / f"pred/out_{name}.png", PRED)
        save(tmp_path / f"truth/site{name[1]}/{name}_mask.bmp", TRUTH)
    for group, groups in ((r"^p\d", ["p1", "p1", "p2"]), (r"site(\d)", ["1", "1", "2"])):
        options = {"id_pattern": pattern, "group_pattern": group}
        rows = score_folders(tmp_path / "pred", tmp_path / "truth", **options).cases()
        assert rows[0]["id"] == first
        assert [row["group"] for row in rows[:: len(LABELS)]] == groups


def test_axes_that_fit_in_either_order_are_warned_of(tmp_path):
    pair = pair_of((6, 6, 6), LABELS)
    both = written(tmp_path, "a.npy", save, pair, "pred", ".nii")
    with pytest.warns(DeepmlWarning, match="fit in either order"):
        assert counts(score_folders(*both)) == counted(*pair, LABELS)


def test_palettes_that_were_reordered_are_warned_of(tmp_path):
    pred, truth = folders(tmp_path, {"a": (PRED, TRUTH), "b": (PRED, TRUTH)})
    save_with_palette(pred / "a.png", PRED, COLOURS)
    save_with_palette(pred / "b.png", 5 - PRED, COLOURS[::-1])
    with pytest.warns(DeepmlWarning, match=r"b\.png keep one colour at different places"):
        score_folders(pred, truth, classes=6)


def test_a_palette_that_lost_the_truths_unused_colours_is_warned_of(tmp_path):
    both = folders(tmp_path, {"a": (PRED, TRUTH)})
    save_with_palette(both[1] / "a.png", TRUTH, COLOURS)
    save_with_palette(both[0] / "a.png", PRED, np.vstack([[1, 2, 3], COLOURS[:1:-1], [4, 5, 6]]))
    assert counts(score_folders(*both)) == counted(PRED, TRUTH, LABELS)
    (both[0] / "a.png").unlink()
    save_with_palette(both[0] / "a.gif", PRED, COLOURS, optimize=True)
    with pytest.warns(DeepmlWarning, match=r"a\.gif keep one colour at different places"):
        score_folders(*both, classes=6)


@given(st.data(), st.sampled_from(["?", "i1", "u2", ">i4", "u8", "f2", "f8"]), st.booleans())
def test_codes_keep_every_value(data, dtype, transposed):
    shape = arrays.array_shapes(min_dims=2, max_side=7)
    array = data.draw(arrays.arrays("i2", shape, elements=st.integers(-3, 300)))
    array = (abs(array) if "u" in dtype else array).astype(dtype)
    array = array.T if transposed else array
    mask = masks.of_numbers(array)
    np.testing.assert_array_equal(mask.numbers[0][mask.codes], array)


def test_only_a_few_files_are_read_ahead():
    started, threads = [], set()

    def work(item):
        started.append(item), threads.add(threading.get_ident())
        return item

    for place, result in enumerate(read_ahead(work, range(200), 2, "", "")):
        assert result == place
        assert len(started) <= place + 4
    assert len(started) == 200
    assert threading.get_ident() not in threads
