"""Each fault gets one message, with the file, the cause and the fix."""

import gzip
import re
import struct
import sys
import zlib

import nibabel
import numpy as np
import pytest
import tifffile
from mask_files import AFFINE, counted, counts, folders, pair_of, refusal, save
from PIL import Image

from deepml._warnings import DeepmlWarning
from deepml.reports import score_folders

PRED, TRUTH = pair_of((13, 17), [0, 1, 2])
VOLUME = pair_of((19, 21, 17), [0, 1, 2])[1]
RED = np.dstack([PRED * 100, PRED * 0, PRED * 0])


def moved(row, column, by):
    affine = AFFINE.copy()
    affine[row, column] += by
    return lambda path: save(path, VOLUME, affine)


def holding(array):
    return lambda path: save(path, array)


def animated(path):
    Image.fromarray(PRED).save(path, save_all=True, append_images=[Image.fromarray(TRUTH)])


def huge_png(path):
    save(path, PRED)
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 40_000, 40_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)


def huge_nifti(path):
    header = nibabel.Nifti1Header()
    header.set_data_shape((4000, 4000, 4000))
    path.write_bytes(gzip.compress(header.binaryblock + bytes(1000)))


def huge_tiff(path):
    tifffile.imwrite(path, PRED, metadata=None)
    with tifffile.TiffFile(path, mode="r+") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            file.pages[0].tags[tag].overwrite(40_000)


def huge_by_text(path):
    save(path, VOLUME)
    path.write_bytes(path.read_bytes().replace(b"19 21 17", b"4000 4000 4000"))


def huge_npy(path):
    header = {"descr": "|u1", "fortran_order": False, "shape": (4000, 4000, 4000)}
    with path.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, header)


def jpeg_tiff(path):
    Image.fromarray(PRED).save(path, compression="jpeg")


SIZE = "has the size {}, but its truth has {}. Resample"
GEOMETRY = "has another geometry than its truth: {}.*Resample.*the truth's header"
SOFT, LIMIT = "holds soft values.*threshold", "claims a size of 40.*the limit is 1,000,000,000"
FAULTS = {
    "size.png": (holding(PRED[:, :9]), SIZE.format("13x9", "13x17")),
    "transposed.png": (holding(PRED.T), SIZE.format("17x13", "13x17")),
    "size.nii": (holding(VOLUME[:9]), SIZE.format("9x21x17", "19x21x17")),
    "spacing.nii": (moved(2, 2, 0.5), GEOMETRY.format("voxels of 0.8x1.1x3 mm, not 0.8x1.1x2.5")),
    "origin.nii": (moved(0, 3, 0.4), GEOMETRY.format("an origin that lies 0.4 mm away")),
    "mirrored.nii": (moved(0, 0, -1.6), GEOMETRY.format("an origin that lies 14.4 mm away")),
    "tilted.nii": (moved(0, 1, 0.05), GEOMETRY.format("axes that point in other directions")),
    "one-hot.nii": (holding(np.stack([VOLUME] * 3, -1)), "has the size 19x21x17x3, but a mask"),
    "one-hot.npy": (holding(np.zeros((3, 2, 13, 17))), "has the size 3x2x13x17, but a mask"),
    "colour.png": (holding(RED), "is a colour mask.*--labels"),
    "alpha.png": (holding(np.dstack([PRED, PRED])), "is partly transparent"),
    "frames.gif": (animated, "has several frames"),
    "jpeg.png": (lambda p: Image.fromarray(PRED).save(p, "JPEG"), "is a JPEG.*PNG"),
    "jpeg.tif": (jpeg_tiff, "is a JPEG.*PNG"),
    "soft.npy": (holding(PRED * 0.45), SOFT),
    "divided.tif": (holding(PRED / 255), SOFT),
    "soft.nii": (holding(np.random.default_rng(0).random(VOLUME.shape)), SOFT),
    "nan.npy": (holding(np.where(PRED, PRED, np.nan)), "holds nan, which is no label"),
    "image.nii": (holding(np.arange(VOLUME.size).reshape(VOLUME.shape)), "holds 6,783 different"),
    "text.npy": (holding(PRED.astype(str)), "holds <U3 of shape"),
    "row.npy": (holding(PRED[0]), r"holds uint8 of shape \(17,\)"),
    "pickle.npy": (holding(PRED.astype(object)), "is damaged or cannot be read"),
    "link.png": (lambda p: p.symlink_to("gone.png"), "is damaged or cannot be read.*No such file"),
    "huge.png": (huge_png, LIMIT),
    "huge.tif": (huge_tiff, LIMIT),
    "huge.nii.gz": (huge_nifti, LIMIT),
    "huge.mha": (huge_by_text, LIMIT),
    "huge.nrrd": (huge_by_text, LIMIT),
    "huge.npy": (huge_npy, "is damaged or cannot be read"),
}


def lone_truth(root, suffix):
    """And the path for its prediction."""
    is_volume = suffix.startswith((".nii", ".mha", ".nrrd"))
    save(root / "truth" / ("a.nii" if is_volume else "a.png"), VOLUME if is_volume else TRUTH)
    (root / "pred").mkdir()
    return root / "pred" / f"a{suffix}", VOLUME if is_volume else PRED


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_a_file(fault, tmp_path, capfd):
    (write, cause), (path, _) = FAULTS[fault], lone_truth(tmp_path, fault[fault.index(".") :])
    write(path)
    for options in ([], ["--classes", 3]):
        said = refusal(capfd, "score", path.parent, tmp_path / "truth", *options)
        assert re.fullmatch(f"deepml: error: {re.escape(str(path))} {cause}.*\n", said)


DAMAGE = {
    "empty": lambda data: b"",
    "text": lambda data: b"version https://example.org/pointer\n" * 30,
    "cut": lambda data: data[: len(data) - max(20, len(data) // 5)],
}
SUFFIXES = ".png", ".bmp", ".gif", ".tif", ".npy", ".nii", ".nii.gz", ".nrrd", ".mha"


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_damaged_file(suffix, damage, tmp_path, capfd):
    path, mask = lone_truth(tmp_path, suffix)
    save(path, mask)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    said = refusal(capfd, "score", path.parent, tmp_path / "truth")
    assert re.fullmatch(f"deepml: error: {re.escape(str(path))} is damaged.*again.\n", said)


@pytest.mark.parametrize(
    ("suffix", "checksum"), [(".png", -13), (".nii.gz", -5), (".nrrd", -5), (".mha", -1)]
)
def test_checksums_are_compared(suffix, checksum, tmp_path, capfd):
    path, mask = lone_truth(tmp_path, suffix)
    save(path, mask)
    data = bytearray(path.read_bytes())
    data[checksum] ^= 1
    path.write_bytes(data)
    assert f"{path} is damaged" in refusal(capfd, "score", path.parent, tmp_path / "truth")


@pytest.mark.parametrize(("header", "data"), [(".mhd", "a.zraw"), (".nhdr", "a.raw.gz")])
def test_damaged_data_beside_its_header(header, data, tmp_path, capfd):
    path = lone_truth(tmp_path, ".nii")[0].with_suffix(header)
    save(path, VOLUME)
    whole = path.with_name(data).read_bytes()
    path.with_name(data).write_bytes(whole[:200] + bytes(20) + whole[220:])
    assert f"{path} is damaged" in refusal(capfd, "score", path.parent, tmp_path / "truth")


@pytest.mark.parametrize("options", [{"compression": "zlib"}, {"imagej": True}])
def test_a_stack_that_is_cut_short_is_not_its_first_slice(options, tmp_path, capfd):
    tifffile.imwrite(path := tmp_path / "a.tif", VOLUME, **options)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
    assert f"{path} is damaged" in refusal(capfd, "score", tmp_path, tmp_path)


def test_channels_need_no_resampling(tmp_path, capfd):
    both = folders(tmp_path, {"a": (np.eye(3)[PRED], TRUTH)}, ".npy")
    assert "13x17x3, but its truth has 13x17. Save one label" in refusal(capfd, "score", *both)


def test_a_picture_beyond_pillows_own_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    report = score_folders(*folders(tmp_path, {"a": (PRED, TRUTH)}))
    assert (counts(report), Image.MAX_IMAGE_PIXELS) == (counted(PRED, TRUTH, range(3)), 10)


@pytest.mark.parametrize(
    ("masks", "options", "message"),
    [
        ((PRED, TRUTH * 2), ["--classes", 3], "truth/a.png has the unknown label 4.*has it.$"),
        ((PRED * 20, TRUTH), ["--protocol", "voc"], "pred/a.png has the unknown label 40"),
        (([[0, 1, 1]], [[0, 1, 255]]), ["--classes", 1], "truth/a.png has .* 255.*--ignore 255"),
        (([range(256)], [[0, 255] * 128]), [], "pred/a.png holds soft values.*threshold"),
        (([range(256)], [[0, 255] * 128]), ["--classes", 1], "pred/a.png holds soft values"),
    ],
)
def test_an_unknown_label(masks, options, message, tmp_path, capfd):
    assert re.search(message, refusal(capfd, "score", *folders(tmp_path, {"a": masks}), *options))


def test_an_unknown_colour(tmp_path, capfd):
    (labels := tmp_path / "l.json").write_text('{"labels": {"a": "#000000", "b": "#640000"}}')
    said = refusal(capfd, "score", *folders(tmp_path, {"a": (RED, RED)}), "--labels", labels)
    assert "a.png has the unknown colour #c80000" in said


def test_pairing_faults_come_together_before_any_file_is_opened(tmp_path, capfd):
    files = {
        "truth": ["lone.png", "twice.png", "photo.png", "x1.png", "x1.NPY"],
        "pred": ["twice.png", "twice.tif", "photo.JPG", "x1.png", "spare.png"],
    }
    for side, names in files.items():
        (tmp_path / side).mkdir()
        for name in names:
            (tmp_path / side / name).touch()
    said = refusal(capfd, "score", tmp_path / "pred", tmp_path / "truth").replace(
        f"{tmp_path}/", ""
    )
    assert re.search(
        r"one id.*\n  truth/x1.NPY and truth/x1.png\n  pred/twice.png and pred/tw", said
    )
    assert re.search(r"JPEG.*PNG.\n  pred/photo.JPG\n", said)
    assert re.search(r"no prediction.*pred/spare.png.*--missing empty.\n  truth/lone.png\n", said)
    assert "damaged" not in said


def test_a_long_list_of_faults_is_cut(tmp_path, capfd):
    both = folders(tmp_path, {"a": (PRED, TRUTH)})
    for number in range(25):
        (both[1] / f"{number}.png").touch()
    assert refusal(capfd, "score", *both).endswith("\n  and 5 more\n")


@pytest.mark.parametrize("labels", [[0, 1, 2], [1, 2, 3]])
def test_a_missing_prediction_can_score_as_a_miss(labels, tmp_path):
    pred, truth = pair_of((13, 17), labels)
    both = folders(tmp_path, {"a": (pred, truth), "b": (pred, truth)})
    (both[0] / "b.png").unlink()
    expected = counted(pred, truth, labels) + counted(pred * 0, truth, labels)
    assert counts(score_folders(*both, missing="empty")) == expected


@pytest.mark.parametrize("labels", ['{"road": 0, "car": 1}', '{"a": "#000000", "b": "#010101"}'])
def test_a_missing_prediction_earns_nothing_on_a_class_0_that_is_no_background(labels, tmp_path):
    (tmp_path / "l.json").write_text(f'{{"labels": {labels}}}')
    both = folders(tmp_path, dict.fromkeys("ab", ([[0, 0, 1]], [[0, 0, 1]])))
    (both[0] / "b.png").unlink()
    report = score_folders(*both, labels=tmp_path / "l.json", missing="empty")
    assert counts(report) == [(2, 0, 0), (1, 0, 0), (0, 0, 2), (0, 0, 1)]


def test_predictions_without_a_truth_are_counted(tmp_path):
    both = folders(tmp_path, {"a": (PRED, TRUTH)})
    for name in "bcde":
        save(both[0] / f"{name}.png", PRED)
    with pytest.warns(DeepmlWarning, match=r"4 predictions have no truth.*d\.png, \.\.\."):
        assert counts(score_folders(*both)) == counted(PRED, TRUTH, range(3))


@pytest.mark.parametrize("side", [0, 1])
def test_a_folder_that_is_empty_or_none(side, tmp_path, capfd):
    both = list(folders(tmp_path, {"a": (PRED, TRUTH)}))
    (both[side] / "a.png").rename(notes := both[side] / "notes.txt")
    assert f"{both[side]} holds no masks" in refusal(capfd, "score", *both, "--missing", "empty")
    for both[side], cause in ((notes, "is a file"), (tmp_path / "gone", "is not there")):
        assert f"{both[side]} {cause}" in refusal(capfd, "score", *both)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b'{"labels": {"a": 1,}}', "is not valid JSON, at line 1"),
        (b'{"labels": {"\xfc": 1}}', "is not Unicode text. Save it as UTF-8"),
        (b"[]", 'has no names under "labels"'),
        (b'{"labels": {"background": 0}}', "has 0 classes"),
        (b'{"labels": {"a": 1, "a": 2}}', "gives 'a' twice"),
        (b'{"labels": {"a": 1.5}}', "gives 'a' the value 1.5"),
        (b'{"labels": {"a": NaN}}', "gives 'a' the value NaN"),
        (b'{"labels": {"a": true}}', "gives 'a' the value true"),
        (b'{"labels": {"a": []}}', "gives 'a' the value []"),
        (b'{"labels": {"a": "red"}}', "gives 'a' the value \"red\""),
        (b'{"labels": {"a": 1, "ignore": 1}}', "gives 1 to 'ignore' and to another name"),
        (None, "cannot be read: No such file"),
    ],
)
def test_a_fault_in_the_labels_file(text, message, tmp_path, capfd):
    path = tmp_path / "dataset.json"
    if text:
        path.write_bytes(text)
    assert f"{path} {message}" in refusal(capfd, "score", tmp_path, tmp_path, "--labels", path)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--protocol coco", "--protocol must be one of 'voc'"),
        ("--classes 0", "--classes must be a positive integer"),
        ("--classes 1000000000", "--classes must be at most 4,096"),
        ("--workers 0", "--workers must be a positive integer"),
        ("--metrics hd96", "--metrics must be one of"),
        ("--metrics nsd", "nsd needs --tolerance"),
        ("--metrics nsd --tolerance -1", "--tolerance must be"),
        ("--metrics nsd --tolerance 1,2,3,4", "one for each of the 3 classes"),
        ("--id-pattern (", "--id-pattern '(' is no regular expression"),
        ("--id-pattern [0-9]", "finds no id in these truths"),
        ("--group-pattern [0-9]", "finds no group in these truths"),
        ("--protocol cityscapes", "files named *_gtFine_labelIds.png"),
    ],
)
def test_a_bad_option(options, message, tmp_path, capfd):
    both = folders(tmp_path, {"a": (PRED, TRUTH)})
    assert message in refusal(capfd, "score", *both, *options.split())


def test_options_that_do_not_go_together(tmp_path):
    both = folders(tmp_path, {"a": (PRED, TRUTH)})
    with pytest.raises(ValueError, match="only one of --protocol, --labels and --classes"):
        score_folders(*both, protocol="voc", classes=3)
    with pytest.warns(DeepmlWarning, match="no effect without --metrics nsd"):
        score_folders(*both, tolerance=2)


def test_a_reader_that_is_not_installed(tmp_path, capfd, monkeypatch):
    both = folders(tmp_path, {"a": (VOLUME, VOLUME)}, ".nii")
    monkeypatch.setitem(sys.modules, "nibabel", None)
    assert "the extra `folders`, needs nibabel" in refusal(capfd, "score", *both)
