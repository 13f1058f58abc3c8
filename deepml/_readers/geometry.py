"""Puts a prediction on its truth's grid by turning and flipping it. Nothing is ever resampled."""

import itertools
import math
from typing import Literal, NamedTuple

import numpy as np

from deepml._readers.masks import Array, MaskError, MaskFile, spelled_size, too_many_axes

# The value of --spacing: the voxel size as (x, y, z), or "header" to use a TIFF's own.
GivenSpacing = tuple[float, ...] | Literal["header"] | None

# How far two headers may differ in a step, and in their origins. Both are shares of a step.
_STEP_SLACK, _SHIFT_SLACK = 0.005, 0.1

_FIX = "Resample it to the truth's grid, by the nearest neighbour"
_EITHER_ORDER = (
    "fit in either order of their axes, which only one of them names. They are paired as stored: "
    "(x, y, z) for NIfTI, and (z, y, x) for NRRD and MHA. To be sure, save both in one format."
)
_MIRRORED = (
    "fit both as they are stored and turned, since an sform and a qform disagree. They are paired "
    "as stored. To be sure, save the prediction with the truth's header."
)


class GeometryError(MaskError):
    """A prediction does not fit its truth's grid. The fix is kept apart, as many files share it."""

    def __init__(self, fault: str, fix: str) -> None:
        super().__init__(f"{fault} {fix}")
        self.fault, self.fix = fault, fix


class Aligned(NamedTuple):
    codes: Array  # The prediction's, in the shape of the squeezed truth's.
    transform: str = "sform"  # The truth's, under which the two fit.
    doubt: str = ""  # Why they might also fit in another way.


def squeezed(codes: Array) -> Array:
    return codes.reshape([codes.shape[axis] for axis in _long_axes(codes.shape)])


def _long_axes(shape: tuple[int, ...]) -> list[int]:
    """List the axes to keep: those of length 1 are dropped, as long as two remain."""
    dropped = [axis for axis in reversed(range(len(shape))) if shape[axis] == 1][: len(shape) - 2]
    if len(shape) - len(dropped) > 3:
        raise MaskError(too_many_axes(shape))
    return [axis for axis in range(len(shape)) if axis not in dropped]


def voxel_size(truth: MaskFile, given: GivenSpacing) -> tuple[float, ...]:
    """Return the voxel's size along each axis of the squeezed truth."""
    axes, stored = _long_axes(truth.codes.shape), truth.codes.ndim
    steps = truth.spacing or (1.0,) * stored
    if isinstance(given, tuple):
        if len(given) not in (len(axes), stored):
            raise MaskError(f"has {len(axes)} axes, but --spacing has {len(given)} numbers.")
        steps = given if truth.spacing and not truth.has_x_last else given[::-1]
    elif given == "header" and not truth.spacing:
        steps = ((math.nan,) * stored + truth.calibration)[-stored:]
    if len(steps) > len(axes):
        steps = tuple(steps[axis] for axis in axes)
    if not all(0 < step < math.inf for step in steps):
        fault = f"has the voxel size {steps}" if truth.spacing else "states no whole voxel size"
        raise MaskError(f"{fault}. Correct its header, or pass --spacing X,Y[,Z].")
    return steps


def directions(truth: MaskFile, transform: str) -> Array | None:
    """Return each squeezed axis's direction, as a unit vector (rightward, forward, upward)."""
    if not truth.transforms:
        return None
    steps = truth.transforms.get(transform, next(iter(truth.transforms.values())))[:3, :3].T
    return (steps / np.linalg.norm(steps, axis=1, keepdims=True))[_long_axes(truth.codes.shape)]


def doubt_of_size(truth: MaskFile, transform: str, given: GivenSpacing) -> str:
    """Return a warning if the file states another voxel size than the one used, or else ""."""
    if truth.calibration and given is None:
        return "is calibrated, but a TIFF's distances are in pixels. For mm, pass --spacing header."
    if "sform" not in truth.transforms or isinstance(given, tuple):
        return ""
    steps, used = np.linalg.norm(truth.transforms["sform"][:3, :3], axis=0), np.array(truth.spacing)
    # Some writers put only the directions there, and then the prediction shows what was meant.
    is_placeholder = transform != "sform" and np.allclose(steps, 1)
    if is_placeholder or np.isclose(steps, used, _STEP_SLACK)[_long_axes(truth.codes.shape)].all():
        return ""
    return (
        f"has a header that contradicts itself: its pixdim says {_mm(used)}, and its sform "
        f"{_mm(steps)}. The pixdim is used. If it is wrong, correct it or pass --spacing X,Y,Z."
    )


def aligned(pred: MaskFile, truth: MaskFile, trusts_voxels: bool) -> Aligned:
    is_reversed = pred.has_x_last != truth.has_x_last and not _lacks_axis_order(pred, truth)
    result = Aligned(pred.codes.T if is_reversed else pred.codes)
    if pred.transforms and truth.transforms and not trusts_voxels:
        result = _by_transforms(pred, truth, result.codes)
    codes, wanted = squeezed(result.codes), squeezed(truth.codes).shape
    if _lacks_axis_order(pred, truth) and codes.T.shape == wanted:
        if codes.shape == wanted:
            result = result._replace(doubt=_EITHER_ORDER)
        else:
            codes = codes.T
    if codes.shape != wanted:
        raise _other_size(codes.shape, wanted)
    return result._replace(codes=codes)


def _by_transforms(pred: MaskFile, truth: MaskFile, as_stored: Array) -> Aligned:
    """Align by any pair of transforms that fits, preferring to leave the voxels as stored."""
    fits: dict[tuple[bool, bool], Aligned] = {}
    faults = []
    for own, true in itertools.product(pred.transforms, truth.transforms):
        try:
            codes = _turned(pred.codes, pred.transforms[own], truth.codes, truth.transforms[true])
            fits.setdefault((codes.strides != as_stored.strides, own != true), Aligned(codes, true))
        except GeometryError as fault:
            faults.append(fault)
    if not fits:
        raise faults[0]
    is_open = min(fits) == (False, True) and (True, False) in fits
    return fits[min(fits)]._replace(doubt=_MIRRORED if is_open else "")


def _lacks_axis_order(pred: MaskFile, truth: MaskFile) -> bool:
    """Tell whether only one side is a bare array, whose axes may be (x, y, z) or (z, y, x)."""
    return (pred.spacing is None) != (truth.spacing is None)


def _turned(codes: Array, affine: Array, truth: Array, true_affine: Array) -> Array:
    steps, true_steps = affine[:3, :3], true_affine[:3, :3]
    true_spacing = np.linalg.norm(true_steps, axis=0)
    cosines = (true_steps / true_spacing).T @ (steps / np.linalg.norm(steps, axis=0))
    order = max(itertools.permutations(range(3)), key=lambda p: abs(cosines[range(3), p]).sum())
    flipped = cosines[range(3), order] < 0
    codes, steps = np.flip(codes.transpose(order), tuple(np.flatnonzero(flipped))), steps[:, order]
    if codes.shape != truth.shape:
        raise _other_size(codes.shape, truth.shape)

    last = np.array(codes.shape) - 1
    origin, steps = affine[:3, 3] + steps @ (last * flipped), np.where(flipped, -steps, steps)
    spacing, long = np.linalg.norm(steps, axis=0), last > 0
    if (abs(spacing - true_spacing) > _STEP_SLACK * true_spacing)[long].any():
        raise _other_geometry(f"voxels of {_mm(spacing)}, not {_mm(true_spacing)}")
    if (np.linalg.norm(steps - true_steps, axis=0) > _STEP_SLACK * true_spacing)[long].any():
        raise _other_geometry("axes that point in other directions")
    # Rounded steps add up along an axis, so the grids need only meet at the file's own origin.
    shift = origin - true_affine[:3, 3] + (steps - true_steps) @ (last * flipped)
    nearer = min(shift, origin - true_affine[:3, 3], key=np.linalg.norm)
    if (abs(np.linalg.solve(true_steps, nearer)) > _SHIFT_SLACK)[long].any():
        raise _other_geometry(f"an origin that lies {np.linalg.norm(nearer):.4g} mm away")
    return codes


def _mm(spacing: Array) -> str:
    return "x".join(f"{step:.4g}" for step in spacing) + " mm"


def _other_size(size: tuple[int, ...], wanted: tuple[int, ...]) -> GeometryError:
    fix = "Save one label for each voxel, such as the argmax" if len(size) > len(wanted) else _FIX
    fault = f"has the size {spelled_size(size)}, but its truth has {spelled_size(wanted)}."
    return GeometryError(fault, f"{fix}.")


def _other_geometry(difference: str) -> GeometryError:
    return GeometryError(
        f"has another geometry than its truth: {difference}.",
        f"{_FIX}. If its voxels match already, save it with the truth's header, or pass "
        "--geometry ignore.",
    )
