"""Whether writing to `out` could change an input before a kernel has read it."""

import torch


def overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """False for every view that slicing and permuting can make, and True for an expanded one."""
    reach = 0
    for stride, n in sorted((stride, n) for stride, n in zip(strides, shape) if n > 1):
        if stride <= reach:
            return 0 not in shape
        reach += stride * (n - 1)
    return False


def clashes(out: torch.Tensor, source: torch.Tensor, in_place: bool) -> bool:
    """`in_place` says that each element of `source` is read only for the same element of `out`."""
    if out.untyped_storage().data_ptr() == source.untyped_storage().data_ptr():
        if _are_disjoint_slices(out, source):
            return False
        same_view = out.data_ptr() == source.data_ptr() and out.element_size() == source.element_size()
        if in_place and same_view and out.shape == source.shape and out.stride() == source.stride():
            return False
    return out.data_ptr() < _end(source) and source.data_ptr() < _end(out)


def _end(tensor: torch.Tensor) -> int:
    last = sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride()))
    return tensor.data_ptr() + (last + 1) * tensor.element_size()


def _are_disjoint_slices(a: torch.Tensor, b: torch.Tensor) -> bool:
    """Two channel slices of one channels-last buffer interleave in memory, yet share nothing."""
    if a.dim() < 3 or a.dim() != b.dim() or a.element_size() != b.element_size():
        return False
    pitch = a.stride(-1)
    for tensor in (a, b):
        pixel_strides = (tensor.stride(0), *tensor.stride()[2:])
        if pitch == 0 or tensor.stride(1) != 1 or any(stride % pitch for stride in pixel_strides):
            return False
    gap = (b.storage_offset() - a.storage_offset()) % pitch
    return a.shape[1] <= gap and gap + b.shape[1] <= pitch
