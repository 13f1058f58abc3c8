"""What a file says beside its voxels: transforms, units, further pages, names and packing."""

import bz2
import gzip
import io
import json
import logging
import re
import struct
import tracemalloc
import zlib

import nibabel
import numpy as np
import pytest
import SimpleITK
import tifffile
from mask_files import AFFINE, counted, counts, folders, pair_of, refusal, save, save_with_palette
from PIL import Image

from deepml.__main__ import main
from deepml._warnings import DeepmlWarning
from deepml.reports import score_folders

PRED, TRUTH = pair_of((13, 17), [0, 1, 2])
VOLUME = pair_of((9, 11, 7), [0, 1, 2])[1]
PERFECT = counted(VOLUME, VOLUME, range(3))


@pytest.fixture
def both(tmp_path):
    for side in ("pred", "truth"):
        (tmp_path / side).mkdir()
    return tmp_path / "pred", tmp_path / "truth"


def apart(axis, shape=(9, 11, 7)):
    """Two boxes that lie one voxel apart, so that their Hausdorff distance is that voxel's size."""
    truth = np.zeros(shape, np.uint8)
    truth[(slice(2, 5),) * len(shape)] = 1
    return np.roll(truth, 1, axis), truth


def distance(both, **options):
    return pytest.approx(score_folders(*both, metrics="hd", **options).compute()["hd"].item(), 1e-5)


def two_forms(path, volume, sform, qform, codes=(2, 1)):
    image = nibabel.Nifti1Image(volume, None)
    image.header.set_sform(sform, codes[0])
    image.header.set_qform(qform, codes[1])
    image.to_filename(path)


def written_by_itk(path, volume, like):
    image = SimpleITK.GetImageFromArray(volume.T)
    image.CopyInformation(SimpleITK.ReadImage(like))
    SimpleITK.WriteImage(image, path)


QFORM = np.diag([1.5, 1.5, 8, 1])
MIRROR = QFORM @ nibabel.affines.from_matvec(np.diag([-1, 1, 1]), [len(VOLUME) - 1, 0, 0])


@pytest.mark.parametrize("suffix", [".nii.gz", ".nrrd"])
@pytest.mark.parametrize("codes", [(2, 1), (1, 1), (2, 0)])
def test_an_sform_of_bare_directions(codes, suffix, both):
    pred, truth = apart(2)
    two_forms(both[1] / "a.nii.gz", truth, np.diag([-1, -1, 1, 1]), QFORM, codes)
    written_by_itk(both[0] / f"a{suffix}", pred, both[1] / "a.nii.gz")
    assert distance(both) == 8


@pytest.mark.parametrize("suffix", [".nii", ".mha"])
@pytest.mark.parametrize("codes", [(2, 1), (1, 1)])
def test_a_qform_that_mirrors_the_sform(codes, suffix, both):
    two_forms(both[1] / "a.nii", VOLUME, MIRROR, QFORM, codes)
    written_by_itk(both[0] / f"a{suffix}", VOLUME, both[1] / "a.nii")
    assert counts(score_folders(*both)) == counts(score_folders(*both[::-1])) == PERFECT


def test_a_mirror_that_the_headers_leave_open(both):
    two_forms(both[1] / "a.nii", VOLUME, MIRROR, QFORM)
    save(both[0] / "a.nii", VOLUME, QFORM)
    with pytest.warns(DeepmlWarning, match="an sform and a qform disagree"):
        assert counts(score_folders(*both)) == PERFECT


@pytest.mark.parametrize("codes", [(2, 1), (2, 0)])
def test_a_pixdim_that_contradicts_the_sform(codes, both):
    for folder, volume in zip(both, apart(2), strict=True):
        two_forms(folder / "a.nii", volume, np.diag([5, 5, 5, 1]), np.eye(4), codes)
    with pytest.warns(DeepmlWarning, match="pixdim says 1x1x1 mm.*5x5x5 mm. The pixdim is used"):
        assert distance(both) == 1
    assert distance(both, spacing=(5, 5, 5)) == 5
    score_folders(*both)  # Without distances it does not matter.


def imagej(path, volume):
    metadata = {"axes": "ZYX", "spacing": 3, "unit": "\\u00B5m"}
    tifffile.imwrite(path, volume, imagej=True, resolution=(2, 4), metadata=metadata)


def ome(path, volume):
    sizes = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.25, "PhysicalSizeZ": 3000}
    metadata = {"axes": "ZYX", "PhysicalSizeZUnit": "nm", **sizes}
    tifffile.imwrite(path, volume, ome=True, metadata=metadata)


def nnunet(path, volume):
    save(path, volume)
    path.with_suffix(".json").write_text(json.dumps({"spacing": [0.003, 0.00025, 0.0005]}))


@pytest.mark.parametrize(("axis", "mm"), [(0, 0.003), (1, 0.00025), (2, 0.0005)])
@pytest.mark.parametrize("write", [imagej, ome, nnunet])
def test_a_calibrated_tiff(write, axis, mm, both):
    pred, truth = apart(axis)
    save(both[0] / "a.tif", pred), write(both[1] / "a.tif", truth)
    with pytest.warns(DeepmlWarning, match="a.tif is calibrated.*--spacing header"):
        assert distance(both) == 1
    assert distance(both, spacing="header") == mm


@pytest.mark.parametrize("beside", ["[]", "{", '{"spacing": "wide"}', '{"shapes": []}'])
def test_a_tiff_that_is_not_calibrated(beside, both, capfd):
    for folder, mask in zip(both, apart(0, (9, 11)), strict=True):
        tifffile.imwrite(folder / "a.tif", mask, imagej=True, resolution=(72, 72))
    (both[1] / "a.json").write_text(beside)
    assert distance(both) == 1
    assert "a.tif states no whole voxel" in refusal(capfd, "score", *both, "--spacing", "header")


def nrrd(path, data, *fields, sizes="9 11 7"):
    head = "NRRD0004", "type: uchar", f"dimension: {len(sizes.split())}", f"sizes: {sizes}"
    path.write_bytes("\n".join([*head, *fields, "\n"]).encode() + data)


def mha(path, data, *fields, sizes="9 11 7", kind="UCHAR"):
    head = "ObjectType = Image", "NDims = 3", f"DimSize = {sizes}", f"ElementType = MET_{kind}"
    path.write_bytes("\n".join([*head, *fields, "ElementDataFile = LOCAL\n"]).encode() + data)


RAW, SPACE = "encoding: raw", "space: left-posterior-superior"
DIRECTIONS = "space directions: (2,0,0) (0,2,0) (0,0,5)"


@pytest.mark.parametrize(
    ("write", "suffix", "fields", "mm"),
    [
        (nrrd, ".nrrd", [RAW, SPACE, DIRECTIONS, 'space units: "µm" "µm" "µm"'], 0.005),
        (nrrd, ".nrrd", [RAW, SPACE, DIRECTIONS, 'space units: "cm" "cm" "cm"'], 50),
        (nrrd, ".nrrd", [RAW, "spacings: 2 2 5", 'units: "nm" "nm" "microns"'], 0.005),
        (mha, ".mha", ["ElementSpacing = 2 2 5", "DistanceUnits = um"], 0.005),
    ],
)
def test_units_in_a_header(write, suffix, fields, mm, both):
    pred, truth = apart(2)
    write(both[1] / f"a{suffix}", truth.T.tobytes(), *fields)
    written_by_itk(both[0] / "a.nii", pred, both[1] / f"a{suffix}")  # ITK drops the unit.
    assert distance(both) == mm


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize(
    "page",
    [
        {"data": TRUTH < 9, "subfiletype": 4, "photometric": "mask"},
        {"data": TRUTH * 0, "subfiletype": 1},
        {"data": TRUTH[:4, :7], "subfiletype": 1},
    ],
)
def test_pages_that_are_no_slices(page, metadata, both):
    for folder, mask in zip(both, (PRED, TRUTH), strict=True):
        with tifffile.TiffWriter(folder / "a.tif") as file:
            file.write(mask, metadata=metadata)
            file.write(**page, metadata=metadata)
    assert counts(score_folders(*both)) == counted(PRED, TRUTH, range(3))


def test_a_tiff_whose_zero_is_white(both):
    for name in "ab":
        save(both[0] / f"{name}.png", PRED > 0)
        tifffile.imwrite(both[1] / f"{name}.tif", TRUTH > 0, photometric="miniswhite")
    with pytest.warns(DeepmlWarning, match="a.tif is a TIFF whose zero is white") as caught:
        assert counts(score_folders(*both)) == counted(PRED > 0, TRUTH > 0, [1]) * 2
    assert len(caught) == 1


def slicer(path, volume, **values):
    save(path, volume)
    image = SimpleITK.ReadImage(path)
    for number, (name, value) in enumerate(values.items()):
        image.SetMetaData(f"Segment{number}_Name", name)
        image.SetMetaData(f"Segment{number}_LabelValue", str(value))
    SimpleITK.WriteImage(image, path, useCompression=True)


@pytest.mark.parametrize(("pred", "name"), [("a.nii.gz", "a"), ("a.seg.nii.gz", "a.seg")])
def test_slicers_suffix(pred, name, both):
    slicer(both[1] / "a.seg.nrrd", VOLUME, liver=1, tumour=2), save(both[0] / pred, VOLUME)
    for report in (score_folders(*both), score_folders(*both[::-1])):
        assert (report.worst()[0][0], counts(report)) == (name, PERFECT)


def test_slicers_names_under_other_values(both, tmp_path, capfd):
    slicer(both[1] / "a.seg.nrrd", VOLUME, liver=1, tumour=2)
    slicer(both[0] / "a.seg.nrrd", np.uint8([0, 2, 1])[VOLUME], Tumour=1, liver=2)
    assert re.search(
        "'Tumour' the value 1, .* gives it 2.*--labels", refusal(capfd, "score", *both)
    )
    (labels := tmp_path / "l.json").write_text('{"labels": {"liver": 1, "tumour": 2}}')
    assert counts(score_folders(*both, labels=labels)) == PERFECT


@pytest.mark.parametrize("count", [2, 3, 4])
@pytest.mark.parametrize("kind", ["list\nSegment0_Name:=a", "list", "vector"])
def test_layers_are_named(kind, count, both, capfd):
    fields = RAW, "kinds: " + re.sub(r"^\w+", r"\g<0> domain domain domain", kind)
    layers = np.stack([at < VOLUME.T for at in range(count)], -1)
    nrrd(both[1] / "a.seg.nrrd", layers.tobytes(), *fields, sizes=f"{count} 9 11 7")
    assert re.search(f"{count} layers.*--class-files", refusal(capfd, "score", both[1], both[1]))


@pytest.mark.parametrize(
    ("sizes", "kind", "lacking"),
    [("9 11 8", "UCHAR", 0), ("9 11 7", "SHORT", 0), ("9 11 7", "UCHAR", 9)],
)
def test_an_mha_with_less_than_its_header_claims(sizes, kind, lacking, both, capfd):
    data = zlib.compress(VOLUME.T.tobytes())
    fields = "CompressedData = True", f"CompressedDataSize = {len(data) - lacking}"
    mha(both[1] / "a.mha", data, *fields, sizes=sizes, kind=kind)
    assert "a.mha is damaged" in refusal(capfd, "score", both[1], both[1])


def test_packing_that_itk_cannot_read(both, capfd):
    nrrd(both[0] / "a.nrrd", bz2.compress(VOLUME.T.tobytes()), "encoding: bzip2")
    assert "a.nrrd is compressed with bzip2" in refusal(capfd, "score", both[0], both[0])
    mha(both[1] / "a.mha", zlib.compress(VOLUME.T.tobytes()), "CompressedData = True")
    assert "a.mha states no CompressedDataSize" in refusal(capfd, "score", both[1], both[1])


def test_a_line_skip(both):
    data = b"one\ntwo\n" + gzip.compress(VOLUME.T.tobytes())
    nrrd(both[1] / "a.nrrd", data, "encoding: gzip", "line skip: 2")
    save(both[0] / "a.npy", VOLUME)
    assert counts(score_folders(*both)) == PERFECT


def test_a_nifti_in_several_gzip_members(both):
    data = nibabel.Nifti1Image(VOLUME, AFFINE).to_bytes()
    (both[0] / "a.nii.gz").write_bytes(gzip.compress(data[:600]) + gzip.compress(data[600:]))
    save(both[1] / "a.nii", VOLUME)
    assert counts(score_folders(*both)) == PERFECT


@pytest.mark.parametrize(
    "names",
    [".nii .nii.gz", ".nii.gz .nii", ".mha .nrrd", ".nrrd .nii.gz", ".tif .png", ".npy .tif"],
)
def test_a_wrong_suffix(names, both):
    real, wrong = names.split()
    save(both[0] / f"a{real}", VOLUME), save(both[1] / "a.nii", VOLUME)
    (both[0] / f"a{real}").rename(both[0] / f"a{wrong}")
    assert counts(score_folders(*both)) == PERFECT


def test_a_channel_before_the_axes_of_a_header(both, capfd):
    save(both[0] / "a.nii", VOLUME[None]), save(both[1] / "a.nii", VOLUME)
    assert re.search("1x9x11x7.*drop the axis of length 1", refusal(capfd, "score", *both))


def test_a_palette_of_black_and_white_beside_a_void_of_255(both):
    pred, truth, options = PRED % 2, TRUTH % 2, {"classes": 3, "ignore": 255}
    save_with_palette(both[0] / "a.png", pred, [[0] * 3, [255] * 3]), save(both[1] / "a.png", truth)
    assert counts(score_folders(*both, **options)) == counted(pred, truth, range(3))
    with pytest.warns(DeepmlWarning, match="black and white, which are read as 0 and 1"):
        assert counts(score_folders(*both[::-1], **options)) == counted(truth, pred, range(3))
    # GIF has no other way to store a grey 255.
    (both[1] / "a.png").unlink(), save(both[1] / "a.gif", truth * 255)
    expected = counted(pred[truth == 0], truth[truth == 0], range(3))
    assert counts(score_folders(*both, **options)) == expected


def test_a_tiny_gif_that_claims_a_vast_size(both, capfd):
    Image.new("L", (1, 1)).save(file := io.BytesIO(), "GIF")
    data = file.getvalue()
    (both[1] / "a.gif").write_bytes(data[:6] + struct.pack("<HH", 31_000, 31_000) + data[10:])
    tracemalloc.start()
    try:
        assert "too short for 31000x31000" in refusal(capfd, "score", both[1], both[1])
        assert tracemalloc.get_traced_memory()[1] < 10**8
    finally:
        tracemalloc.stop()


def test_the_libraries_stay_quiet(both, capfd, caplog, recwarn):
    image = nibabel.Nifti1Image(VOLUME, AFFINE).to_bytes()
    (both[1] / "a.nii").write_bytes(image[:80] + struct.pack("<f", -0.8) + image[84:])  # pixdim
    tifffile.imwrite(both[1] / "b.tif", TRUTH, description='{"shape": [2, 3]}', metadata=None)
    save(both[1] / "c.png", TRUTH)
    data, empty_animation = (both[1] / "c.png").read_bytes(), b"acTL" + bytes(8)
    chunk = struct.pack(">I12sI", 8, empty_animation, zlib.crc32(empty_animation))
    (both[1] / "c.png").write_bytes(data[:33] + chunk + data[33:])
    mha(both[1] / "d.mha", VOLUME.T.tobytes(), "AnatomicalOrientation = ???", "Modality = ?")
    assert main(["score", str(both[1]), str(both[1])]) == 0
    score_folders(both[1], both[1])
    heard = [record for record in caplog.records if record.levelno > logging.INFO]
    assert (capfd.readouterr().err, heard, recwarn.list) == ("", [], [])
    assert SimpleITK.ProcessObject.GetGlobalWarningDisplay()
    tifffile.imread(both[1] / "b.tif")
    assert caplog.records[-1].name.startswith("tifffile")


@pytest.mark.parametrize(("axis", "mm"), [(0, 2), (1, 3), (2, 5)])
@pytest.mark.parametrize("suffix", [".nii", ".nrrd", ".tif", ".npy"])
def test_a_given_spacing_of_a_volume(suffix, axis, mm, tmp_path):
    pair = [each if suffix in (".nii", ".nrrd") else each.T for each in apart(axis)]
    assert distance(folders(tmp_path, {"a": pair}, suffix), spacing=(2, 3, 5)) == mm


def test_a_given_spacing_of_a_picture(tmp_path, capfd):
    both = folders(tmp_path, {"a": apart(1, (9, 11))})  # Apart along a row.
    assert distance(both, spacing="0.5,7") == 0.5
    said = refusal(capfd, "score", *both, "--spacing", "1,2,3")
    assert "a.png has 2 axes, but --spacing has 3" in said
    for bad in ("1", "1,0", "1,nan", "wide", "1,2,3,4"):
        assert "--spacing must be X,Y or" in refusal(capfd, "score", *both, "--spacing", bad)
    for path in (folder / "a.png" for folder in both):
        SimpleITK.WriteImage(SimpleITK.ReadImage(path), path.with_suffix(".mha")), path.unlink()
    assert distance(both, spacing=(0.5, 7)) == distance(both, spacing=(0.5, 7, 9)).expected == 0.5


def test_all_other_geometries_are_listed_and_can_be_ignored(tmp_path, capfd):
    both = folders(tmp_path, dict.fromkeys("abcd", apart(2)), ".nii")
    for name, affine in (("a.nii", np.eye(4)), ("d.nrrd", np.diag([-1, 1, 1, 1]) @ AFFINE)):
        (both[0] / f"{name[0]}.nii").unlink(), save(both[0] / name, apart(2)[0], affine)
    said = refusal(capfd, "score", *both)
    assert re.findall(r"pred/(\S+) has another geometry", said) == ["a.nii", "d.nrrd"]
    assert said.count("--geometry ignore") == 1
    assert distance(both, geometry="ignore") == AFFINE[2, 2]
    save(both[0] / "b.nii", VOLUME[:5])
    assert "has the size 5x11x7" in refusal(capfd, "score", *both, "--geometry", "ignore")
