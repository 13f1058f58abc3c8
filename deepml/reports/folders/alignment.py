"""Puts a prediction on its truth's grid by turning and flipping it. Nothing is ever resampled."""

import itertools
import math

import numpy as np

from deepml.reports.folders.masks import Array, Mask, MaskError, spelled_size
from deepml.reports.folders.readers import too_many_axes

# How far two headers may differ in a step, and in their origins. Both are shares of a step.
_STEP_SLACK, _SHIFT_SLACK = 0.005, 0.1

_FIX = "Resample it to the truth's grid, by the nearest neighbour"


def squeezed(mask: Mask) -> Mask:
    """Without axes of length 1, as long as two remain."""
    shape = mask.codes.shape
    dropped = [axis for axis in reversed(range(len(shape))) if shape[axis] == 1][: len(shape) - 2]
    if len(shape) - len(dropped) > 3:
        raise MaskError(too_many_axes(shape))
    spacing = mask.spacing and tuple(np.delete(mask.spacing, dropped).tolist())
    if spacing and not all(0 < step < math.inf for step in spacing):
        raise MaskError(f"has the voxel size {spacing}. Correct its header.")
    return mask._replace(codes=mask.codes.squeeze(tuple(dropped)), spacing=spacing)


def aligned(pred: Mask, truth: Mask) -> Array:
    """The prediction's codes, in the shape of the squeezed truth's."""
    if pred.affine is not None and truth.affine is not None:
        pred = pred._replace(codes=_turned(pred.codes, pred.affine, truth.codes, truth.affine))
    elif pred.has_x_last != truth.has_x_last and not _lacks_axis_order(pred, truth):
        pred = pred._replace(codes=pred.codes.T)
    codes, wanted = squeezed(pred._replace(spacing=None)).codes, squeezed(truth).codes.shape
    if codes.shape != wanted and _lacks_axis_order(pred, truth):
        codes = codes.T if codes.T.shape == wanted else codes
    if codes.shape != wanted:
        raise MaskError(_other_size(codes.shape, wanted))
    return codes


def is_guessed(pred: Mask, truth: Mask) -> bool:
    """Whether the sizes leave open in which order the axes of a file without a header come."""
    shape = squeezed(truth).codes.shape
    return _lacks_axis_order(pred, truth) and shape == shape[::-1]


def _lacks_axis_order(pred: Mask, truth: Mask) -> bool:
    """nibabel gives (x, y, z) and ITK gives (z, y, x), and a bare array may be from either."""
    return (pred.spacing is None) != (truth.spacing is None)


def _turned(codes: Array, affine: Array, truth: Array, true_affine: Array) -> Array:
    steps, true_steps = affine[:3, :3], true_affine[:3, :3]
    true_spacing = np.linalg.norm(true_steps, axis=0)
    cosines = (true_steps / true_spacing).T @ (steps / np.linalg.norm(steps, axis=0))
    order = max(itertools.permutations(range(3)), key=lambda p: abs(cosines[range(3), p]).sum())
    flipped = cosines[range(3), order] < 0
    codes, steps = np.flip(codes.transpose(order), tuple(np.flatnonzero(flipped))), steps[:, order]
    if codes.shape != truth.shape:
        raise MaskError(_other_size(codes.shape, truth.shape))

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


def _other_size(found: tuple[int, ...], wanted: tuple[int, ...]) -> str:
    fix = "Save one label for each voxel, such as the argmax" if len(found) > len(wanted) else _FIX
    return f"has the size {spelled_size(found)}, but its truth has {spelled_size(wanted)}. {fix}."


def _other_geometry(difference: str) -> MaskError:
    return MaskError(
        f"has another geometry than its truth: {difference}. {_FIX}. If its voxels match already, "
        "save it with the truth's header."
    )
