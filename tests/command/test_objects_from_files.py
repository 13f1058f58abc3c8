"""`deepml score` on numbered objects and on COCO's JSON, against values worked by hand."""

import copy
import json
import re

import numpy as np
import pytest
from command_output import Parsed, as_json, printed, values
from mask_files import folders, refusal, save

from deepml._command.output import pictures
from deepml._warnings import DeepmlWarning
from deepml.reports import MetricReport, score_folders

# IoUs of 1 and 1/3, a miss, and two false alarms.
TRUTH = np.array([[1, 1, 0, 2, 2, 2, 0, 3, 0, 0], [0] * 10])
PRED = np.array([[9, 9, 0, 4, 0, 0, 0, 0, 1, 2], [0] * 10])


@pytest.mark.parametrize(("least", "matches", "iou"), [(0.5, 1, 1), (0.3, 2, 4 / 3)])
def test_instances(least, matches, iou, tmp_path, capsys):
    both = folders(tmp_path, {"a": (PRED, TRUTH), "empty": (PRED * 0, TRUTH * 0)})
    given = "--instances", "--match-iou", least, "--out", tmp_path
    expected = {"f1": 2 * matches / 7, "precision": matches / 4, "recall": matches / 3}
    expected |= {"accuracy": matches / (7 - matches), "pq": 2 * iou / 7}
    assert values(as_json(capsys, "score", *both, *given)) == pytest.approx(expected)
    report = score_folders(*both, instances=True, match_iou=least)
    assert isinstance(report, MetricReport)
    assert report.compute() == pytest.approx(expected)
    assert printed(capsys, "compare", tmp_path, tmp_path).out.startswith("f1: b - a = +0")

    page = Parsed(tmp_path / "report.html")
    why = f"Of 3 true objects, {3 - matches} have no match; of 4 predicted, {4 - matches}."
    kinds = "matched", "both at once" if matches == 1 else "matched", "missed", "false alarm"
    assert why in page.text
    assert page.pictures("errors")[0][0, [0, 3, 7, 9]].tolist() == [
        pictures.MATCHES[k] for k in kinds
    ]


def test_objects_in_colour_and_more_than_a_file_may_have_classes(tmp_path, capsys):
    cells = np.arange(70 * 70, dtype=np.uint32).reshape(70, 70)
    save(tmp_path / "truth/a.tif", cells * 100_000)
    save(tmp_path / "pred/a.png", np.uint8(np.dstack([cells % 256, cells // 256, cells * 0])))
    both = tmp_path / "pred", tmp_path / "truth"
    assert score_folders(*both, instances=True).compute()["pq"] == 1
    assert re.search("limit is 4,096.*--instances", refusal(capsys, "score", both[1], both[1]))


def test_mistakes_with_instances(tmp_path, capsys):
    both = folders(tmp_path, {"a": ((PRED > 0) * 255, TRUTH)})
    with pytest.warns(DeepmlWarning, match="0 and 255 counts as one object.*lesion_f1"):
        score_folders(*both, instances=True)
    assert "has no classes" in refusal(capsys, "score", *both, "--instances", "--ignore", 9)
    assert "above 0" in refusal(capsys, "score", *both, "--instances", "--match-iou", 50)
    (both[0] / "a.png").unlink()
    assert score_folders(both[1], both[1], instances=True).compute()["f1"] == 1
    save(both[0] / "a.npy", -PRED)
    assert "a.npy holds -9" in refusal(capsys, "score", *both, "--instances")


BOX, FAR = [0, 0, 10, 10], [50, 50, 10, 10]
ANNOTATIONS = {
    "images": [{"id": 10, "file_name": "<u>.jpg"}, {"id": 9}, {"id": 200}],
    "categories": [{"id": 90, "name": "=<s>"}, {"id": 3, "name": "cat"}, {"id": 7, "name": "dog"}],
    "annotations": [
        {"image_id": 9, "category_id": 3, "bbox": BOX, "area": 5000},
        {"image_id": 10, "category_id": 90, "bbox": BOX},
        {"image_id": 10, "category_id": 90, "bbox": [40, 40, 50, 50], "iscrowd": 1},
        {"image_id": 200, "category_id": 90, "bbox": BOX},  # An image without detections.
    ],
}
RESULTS = [
    {"image_id": 10, "category_id": 3, "bbox": BOX, "score": 0.5},  # False, and after image 9.
    {"image_id": 9, "category_id": 3, "bbox": BOX, "score": 0.5},
    {"image_id": 10, "category_id": 90, "bbox": FAR, "score": 0.9},  # On the crowd.
    {"image_id": 10, "category_id": 90, "bbox": BOX, "score": 0.8},
]


def written(root, results=RESULTS, annotations=ANNOTATIONS):
    for name, content in ("results", results), ("truth", annotations):
        text = content if isinstance(content, str) else json.dumps(content)
        (root / f"{name}.json").write_text(text, "utf-8-sig")
    return root / "results.json", root / "truth.json"


@pytest.mark.parametrize(
    "results",
    [
        RESULTS,
        {"annotations": RESULTS},
        [
            row | {"image_id": str(row["image_id"]), "category_id": row["category_id"] * 1.0}
            for row in RESULTS
        ],
    ],
)
def test_cocos_json(results, tmp_path, capsys):
    found = as_json(capsys, "score", *written(tmp_path, results))
    half = 51 / 101  # The recall points up to 0.5.
    by_class = {row["class"]: row["map"] for row in found["classes"]}
    assert by_class == {"cat": 1, "dog": None, "=<s>": pytest.approx(half)}
    sizes = [values(found)[key] for key in ("map", "map_small", "map_medium", "map_large")]
    assert sizes == pytest.approx([(1 + half) / 2, half, 1, None])


def scene():
    """Three images with two objects each, and results that are all right."""
    truth = {
        "images": [{"id": n, "file_name": f"val/{n % 3 + 1:03}.jpg"} for n in (1, 2, 3)],
        "categories": [{"id": n, "name": name} for n, name in enumerate(["cat", "cat", "dog"])],
        "annotations": [
            {"id": 2 * n + c, "image_id": n, "category_id": c, "bbox": [50 * n, 90 * c, 20, 30]}
            for n in (1, 2, 3)
            for c in (1, 2)
        ],
    }
    return [each | {"score": 0.5} for each in truth["annotations"]], truth


def changed(rows, **changes):
    return [row | {key: change(row[key]) for key, change in changes.items()} for row in rows]


def test_results_are_matched_by_their_names(tmp_path, capsys):
    def scored(results):
        return values(as_json(capsys, "score", *written(tmp_path, results, truth)))["map"]

    results, truth = scene()
    whole = {
        "images": [{"id": n % 3, "file_name": f"D:\\{n % 3 + 1:03}.png"} for n in (1, 2, 3)],
        "categories": [{"id": 1, "name": "cat"}, {"id": 0, "name": "Dog"}],
        "annotations": changed(results, image_id=lambda n: n % 3, category_id=lambda c: c % 2),
    }
    assert scored(whole) == 1
    whole["categories"][1]["name"] = "fox"
    assert "detections for 'fox'" in refusal(capsys, "score", *written(tmp_path, whole, truth))
    named = [r | {"file_name": f"{r['image_id'] % 3 + 1:03}.jpg"} for r in results]
    assert scored(changed(named, image_id=lambda n: n % 3 + 1)) == 1
    for stem, image_id in (("{}.b", "{}.b".format), ("{:05}", int)):
        truth["images"] = [{"id": n, "file_name": stem.format(n + 1) + ".jpg"} for n in (1, 2, 3)]
        assert scored(changed(results, image_id=lambda n, to=image_id: to(n + 1))) == 1


@pytest.mark.filterwarnings("always::deepml._warnings.DeepmlWarning")
@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"bbox": lambda b: [*b[:2], b[0] + 20, b[1] + 30]}, "--box-format xyxy"),
        ({"bbox": lambda b: [b[0] + 10, b[1] + 15, 20, 30]}, "--box-format cxcywh"),
        ({"category_id": lambda c: c - 1}, "under other categories"),
        ({"image_id": lambda n: n % 3 + 1}, "as a file's stem"),
        ({"bbox": lambda b: [0, 0, 9, 9]}, ""),
    ],
)
def test_results_that_fit_when_read_otherwise(changes, said, tmp_path, capsys):
    results, truth = scene()
    both = written(tmp_path, changed(results, **changes), truth)
    warned = printed(capsys, "score", *both).err
    assert said in warned if said else not warned
    if said.startswith("--"):
        assert values(as_json(capsys, "score", *both, *said.split(), "--out", tmp_path))["map"] == 1
        assert '<rect x="50" y="90" width="20"' in (tmp_path / "report.html").read_text()


@pytest.mark.filterwarnings("always::deepml._warnings.DeepmlWarning")
def test_crowds_the_cap_and_an_id_of_0(tmp_path, capsys):
    results, truth = scene()
    truth["annotations"] = [row | {"iscrowd": row["id"] > 4} for row in truth["annotations"]]
    truth["annotations"][0]["id"] = 0
    out, err = printed(capsys, "score", *written(tmp_path, results, truth))
    assert '67% of the objects have "iscrowd"' in err
    assert "the id 0" in out
    many = [results[0] | {"bbox": [20 * n, 0, 10, 10]} for n in range(200)]
    both = written(tmp_path, many, truth | {"annotations": many})
    assert "--max-detections" in printed(capsys, "score", *both).err
    assert values(as_json(capsys, "score", *both, "--max-detections", 200))["map"] == 1


def test_ids_that_are_text_break_ties_as_text(tmp_path, capsys):
    truth = ANNOTATIONS | {"images": changed(ANNOTATIONS["images"], id=str)}
    found = as_json(capsys, "score", *written(tmp_path, RESULTS, truth))
    assert found["classes"][0]["map"] == 0.5  # The false box of "10" comes before "9".


def test_other_formats_of_boxes_are_named(tmp_path, capsys):
    results, truth = written(tmp_path)
    (studio := tmp_path / "studio.json").write_text('[{"id": 1, "annotations": [], "data": {}}]')
    for name in "voc/a.xml", "yolo/a.txt", "yolo/a.jpg":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("<a>")
    voc, yolo = tmp_path / "voc", tmp_path / "yolo"
    pairs = [(results, each) for each in (studio, voc, voc / "a.xml")]
    for both in *pairs, (studio, truth), (yolo, yolo), (voc / "a.xml", voc / "a.xml"):
        assert "from COCO's JSON alone" in refusal(capsys, "score", *both)


def test_no_detections_at_all(tmp_path, capsys):
    assert values(as_json(capsys, "score", *written(tmp_path, [])))["map"] == 0


def test_the_page_of_boxes(tmp_path, capsys):
    printed(capsys, "score", *written(tmp_path), "--out", tmp_path)
    page = Parsed(tmp_path / "report.html")
    said = "|".join(page.text)
    assert "<u>.jpg (id 10)|Misses: none|False alarms: cat 1" in said
    assert "(id 200)|Misses: =<s> 1|False alarms: none" in said
    assert not {tag for tag, _ in page.tags} & {"u", "s"}
    assert sum(tag == "rect" for tag, _ in page.tags) == 8
    assert printed(capsys, "table", f"A={tmp_path}").out.split()[1] == "map"


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"category_id": 0}, 'entry 2 has the "category_id" 0, but the annotations have 3, 7, 90'),
        ({"image_id": "a.jpg"}, """entry 2 has the "image_id" 'a.jpg'"""),
        ({"bbox": [1, 2, 3]}, 'entry 2 has the "bbox" [1, 2, 3]. Give [x, y, width, height]'),
        ({"bbox": [1, 2, -3, 4]}, "entry 2 has a negative side"),
        ({"score": None}, 'entry 2 has the "score" null'),
        ({"bbox": ...}, 'entry 2 has no "bbox"'),
    ],
)
def test_a_fault_in_the_results(change, said, tmp_path, capsys):
    results = copy.deepcopy(RESULTS)
    results[1] = {key: value for key, value in (results[1] | change).items() if value is not ...}
    assert said in refusal(capsys, "score", *written(tmp_path, results))


def test_other_faults_of_cocos_json(tmp_path, capsys):
    assert "Name the results first" in refusal(capsys, "score", *written(tmp_path)[::-1])
    assert "--classes is no option" in refusal(capsys, "score", *written(tmp_path), "--classes", 3)
    assert "line 2, column 1" in refusal(capsys, "score", *written(tmp_path, "{}\n{}"))
    twice = ANNOTATIONS | {"images": ANNOTATIONS["images"] * 2}
    assert "entry 4 repeats the id 10" in refusal(capsys, "score", *written(tmp_path, [], twice))
