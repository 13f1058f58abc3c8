"""The benchmarks' rules, as data. A published score depends on them, so they never change."""

import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from deepml._readers.labels import Labels
from deepml._readers.pairing import Naming


class Protocol(NamedTuple):
    labels: Labels
    headline: tuple[str, ...] = ("iou",)
    metrics: tuple[str, ...] = ()
    naming: Naming = Naming()
    tolerance: tuple[float, ...] | None = None
    absent: float = math.nan  # The pooled scores of a class that is in no file.
    both_empty_is_perfect: bool = False  # Otherwise a class in neither mask skips that case.
    missed_distance: float | None = None
    dilation: int = 3
    min_volume: float = 50
    match_iou: float = 0.5
    instances: bool = False  # Whether the labels number objects.


_VOC = (
    *("background", "aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat"),
    *("chair", "cow", "diningtable", "dog", "horse", "motorbike", "person", "pottedplant"),
    *("sheep", "sofa", "train", "tvmonitor"),
)
_CITYSCAPES = {
    "road": 7,
    "sidewalk": 8,
    "building": 11,
    "wall": 12,
    "fence": 13,
    "pole": 17,
    "traffic light": 19,
    "traffic sign": 20,
    "vegetation": 21,
    "terrain": 22,
    "sky": 23,
    "person": 24,
    "rider": 25,
    "car": 26,
    "truck": 27,
    "bus": 28,
    "train": 31,
    "motorcycle": 32,
    "bicycle": 33,
}
_BRATS_4 = (
    "Before 2023, BraTS numbered the enhancing tumour 4, where it now has 3. Change 4 to 3, or "
    'give --labels the regions "WT": [1, 2, 4], "TC": [1, 4] and "ET": 4. From 2024, a glioma\'s 4 '
    "is its resection cavity, for which this protocol has no rule."
)
_BRATS = Protocol(
    Labels(("WT", "TC", "ET"), ((1, 2, 3), (1, 3), (3,)), regions=True, advice={4: _BRATS_4}),
    headline=("lesion_dice", "lesion_hd95"),
    metrics=("hd95", "lesion_dice", "lesion_hd95"),
    naming=Naming(id_pattern=r"(?<!\d)\d{5}-\d{3}(?!\d)", no_mask=r"-(t1c|t1n|t2f|t2w)$"),
    both_empty_is_perfect=True,
    missed_distance=374,
)


def _one_value_each(values: Mapping[str, int]) -> Labels:
    return Labels(tuple(values), tuple((value,) for value in values.values()))


PROTOCOLS: Mapping[str, Protocol] = MappingProxyType(
    {
        "voc": Protocol(
            _one_value_each({name: value for value, name in enumerate(_VOC)})._replace(
                void=(255,), has_background=True
            )
        ),
        "cityscapes": Protocol(
            _one_value_each(_CITYSCAPES)._replace(others_are_void=True),
            naming=Naming(
                id_pattern=r"[^_]+_\d{6}_\d{6}",
                no_mask=r"_gtFine_(color|instance\w*|labelTrainIds)$",
                truth_ending="_gtFine_labelIds",
            ),
        ),
        "ade20k": Protocol(
            _one_value_each({str(value): value for value in range(1, 151)})._replace(void=(0,)),
            absent=0,
        ),
        "kits23": Protocol(
            Labels(("kidney and masses", "masses", "tumor"), ((1, 2, 3), (2, 3), (2,)), True),
            headline=("case_dice", "nsd"),
            metrics=("nsd",),
            naming=Naming(not_in_id=r"/segmentation$", no_mask=r"/imaging$|/instances/"),
            tolerance=(1.0330772532390826, 1.1328796488598762, 1.1498198361434828),
            both_empty_is_perfect=True,
        ),
        "brats2023": _BRATS,
        "brats2023-men": _BRATS._replace(dilation=1),
        "brats2023-met": _BRATS._replace(dilation=1, min_volume=2),
    }
)
