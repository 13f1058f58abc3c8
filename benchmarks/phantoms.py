"""Label volumes with the sizes and the faults of real scans' segmentations."""

import numpy as np
import torch

HEAD_AND_NECK = (156, 512, 512), (2.5, 0.98, 0.98)
BRAIN = (155, 240, 240), (1.0, 1.0, 1.0)

# Each organ's centre and radii in mm. One off the midline has a twin on the other side.
_ORGANS = [
    ((310, 230, 0), (58, 85, 66)),  # brain
    ((50, 260, 75), (55, 70, 52)),  # lungs
    ((205, 170, 0), (22, 32, 42)),  # mandible
    ((130, 275, 0), (115, 9, 10)),  # spinal canal
    ((130, 275, 0), (110, 4, 5)),  # spinal cord
    ((268, 245, 0), (28, 14, 15)),  # brainstem
    ((230, 235, 58), (28, 18, 14)),  # parotids
    ((185, 205, 32), (17, 12, 10)),  # submandibular glands
    ((290, 140, 32), (12, 12, 12)),  # orbits
    ((292, 165, 22), (4, 14, 3)),  # optic nerves
    ((298, 142, 48), (6, 6, 3)),  # lacrimal glands
    ((290, 132, 32), (5, 3, 5)),  # lenses
    ((262, 228, 36), (4, 3, 3)),  # cochleas
]


def head_and_neck(zoom=1.0):
    """Two observers' outlines of 21 organs, and their spacing. `zoom` makes each axis finer."""
    shape = tuple(round(size * zoom) for size in HEAD_AND_NECK[0])
    spacing = tuple(step / zoom for step in HEAD_AND_NECK[1])
    organs = [
        ((z, y, 250 + side), radii) for (z, y, x), radii in _ORGANS for side in sorted({x, -x})
    ]
    volumes = np.zeros((2, *shape), np.uint8)
    for observer, volume in enumerate(volumes):
        for label, (centre, radii) in enumerate(organs, 1):
            _paint(volume, spacing, label, centre, radii, seed=100 * observer + label)
    return *volumes, spacing


def with_strays(volume, spacing):
    """A copy with a blob of each class, 16 mm wide, near the volume's edge."""
    volume, random = volume.copy(), np.random.default_rng(0)
    depth, _, width = np.multiply(volume.shape, spacing)
    for label in range(1, volume.max() + 1):
        centre = random.uniform(12, depth - 12), 20, width * label / (volume.max() + 1)
        _paint(volume, spacing, label, centre, (8, 8, 8), seed=label)
    return volume


def tumours():
    """A glioma and six satellites, each three nested labels. The prediction misses and adds one."""
    (shape, spacing), random = BRAIN, np.random.default_rng(0)
    lesions = [((80, 100, 90), 28)]
    lesions += [
        (random.uniform((40, 100, 110), (120, 180, 190)), random.uniform(4, 9)) for _ in range(7)
    ]
    volumes = np.zeros((2, *shape), np.uint8)
    for side, volume in enumerate(volumes):
        for number, (centre, radius) in enumerate(lesions[: 6 + side] + lesions[7 + side :]):
            for label, share in ((2, 1.0), (3, 0.7), (1, 0.4)):
                radii = (share * radius,) * 3
                _paint(volume, spacing, label, centre, radii, seed=100 * side + 4 * number + label)
    return *volumes, spacing


def regions(labels):
    """The overlapping regions of BraTS as channels: whole tumour, core and enhancing tumour."""
    return np.stack([labels > 0, (labels == 1) | (labels == 3), labels == 3])


def noise(shape, labels):
    return np.random.default_rng(0).integers(0, labels, shape, np.uint8)


def _paint(volume, spacing, label, centre, radii, seed):
    """An ellipsoid whose outline wanders by a millimetre or two, and now and then by far more."""
    box, offsets = [], []
    for size, step, middle, radius in zip(volume.shape, spacing, centre, radii, strict=True):
        first, last = (int((middle + side * (radius + 12)) / step) for side in (-1, 1))
        box.append(slice(max(first, 0), min(last, size)))
        offsets.append((np.arange(size, dtype=np.float32)[box[-1]] * step - middle) / radius)
    z, y, x = np.ix_(*offsets)
    reach = np.sqrt(z**2 + y**2 + x**2)
    knots = [int(radius / 6) + 4 for radius in radii]
    coarse = torch.tensor(np.random.default_rng(seed).standard_t(4, knots), dtype=torch.float32)
    wander = torch.nn.functional.interpolate(coarse[None, None], reach.shape, mode="trilinear")
    volume[tuple(box)][reach < 1 + wander[0, 0].numpy() / max(min(radii), 8)] = label
