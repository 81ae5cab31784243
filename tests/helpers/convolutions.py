"""Convolutions and pooling by their definition, one tap at a time, in any number of dims."""

import numpy as np


def _taps(weight, places, stride, dilation):
    """Each tap's matrix, and the index of the elements of the padded images that it meets."""
    stride, dilation = (np.broadcast_to(numbers, len(places)) for numbers in (stride, dilation))
    for tap in np.ndindex(weight.shape[2:]):
        firsts = np.multiply(tap, dilation)
        yield weight[(..., *tap)], (..., *map(slice, firsts, firsts + np.multiply(places, stride), stride))


def _spans(weight, dilation):
    return (np.array(weight.shape[2:]) - 1) * dilation + 1


def _grouped(x, axis, groups):
    return x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :])


def _shifted(x, bias):
    return x if bias is None else x + bias.reshape(-1, *[1] * (x.ndim - 2))


def correlated(x, weight, bias=None, stride=1, padding=0, dilation=1, groups=1):
    x = np.pad(x, [(0, 0), (0, 0), *((side, side) for side in np.broadcast_to(padding, x.ndim - 2))])
    places = (x.shape[2:] - _spans(weight, dilation)) // stride + 1
    total = sum(
        np.einsum("goc,ngc...->ngo...", _grouped(matrix, 0, groups), _grouped(x[met], 1, groups), optimize=True)
        for matrix, met in _taps(weight, places, stride, dilation)
    )
    return _shifted(total.reshape(len(x), len(weight), *places), bias)


def spread_out(x, weight, bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1):
    lengths = (np.array(x.shape[2:]) - 1) * stride + _spans(weight, dilation) + output_padding
    total = np.zeros((len(x), groups, weight.shape[1], *lengths), np.result_type(x, weight))
    for matrix, met in _taps(weight, x.shape[2:], stride, dilation):
        total[met] += np.einsum("gco,ngc...->ngo...", _grouped(matrix, 0, groups), _grouped(x, 1, groups))
    sides = np.broadcast_to(padding, len(lengths))
    total = total.reshape(len(x), groups * weight.shape[1], *lengths)
    return _shifted(total[(..., *map(slice, sides, lengths - sides))], bias)


def gradients_by_definition(x, weight, g, stride=1, padding=0, dilation=1, groups=1):
    """Those of `correlated` for the images and the filters."""
    sides = np.broadcast_to(padding, x.ndim - 2)
    padded = np.pad(x, [(0, 0), (0, 0), *((side, side) for side in sides)])
    of_images, of_filters, g = np.zeros(padded.shape), np.zeros(weight.shape), _grouped(g, 1, groups)
    for tap, (matrix, met) in zip(np.ndindex(weight.shape[2:]), _taps(weight, g.shape[3:], stride, dilation)):
        spread = np.einsum("goc,ngo...->ngc...", _grouped(matrix, 0, groups), g, optimize=True)
        of_images[met] += spread.reshape(of_images[met].shape)
        flat = (a.reshape(*a.shape[:3], -1) for a in (g, _grouped(padded[met], 1, groups)))
        of_filters[(..., *tap)] = np.einsum("ngop,ngcp->goc", *flat, optimize=True).reshape(matrix.shape)
    return of_images[(..., *map(slice, sides, sides + x.shape[2:]))], of_filters


def pooled_window_by_window(
    x,
    reduce,
    kernel_size,
    stride,
    padding=0,
    dilation=1,
    ceil_mode=False,
    count_include_pad=True,
    divisor_override=None,
):
    """`reduce` is np.max or np.mean. Sizes are the same in every dim, and follow the formulas of PyTorch's manual."""

    def windows(length):
        places = (np.ceil if ceil_mode else np.floor)(
            (length + 2 * padding - (kernel_size - 1) * dilation - 1) / stride
        )
        starts = [start - padding for start in np.arange(int(places) + 1) * stride if start < length + padding]
        taps = [start + dilation * np.arange(kernel_size) for start in starts]
        return [(at[(at >= 0) & (at < length)], (at < length + padding).sum()) for at in taps]

    sides = [windows(length) for length in x.shape[2:]]
    result = np.empty((*x.shape[:2], *map(len, sides)), x.dtype)
    for place in np.ndindex(result.shape[2:]):
        inside, with_padding = zip(*(side[at] for side, at in zip(sides, place)))
        window = x[(..., *np.ix_(*inside))].reshape(*x.shape[:2], -1)
        divisor = divisor_override or (np.prod(with_padding) if count_include_pad else window.shape[2])
        result[(..., *place)] = window.max(2) if reduce is np.max else window.sum(2) / divisor
    return result


def pooled_by_definition(x, kind, size, stride, padding):
    """The maxima or the means of the windows, and a function from their cotangent to the gradient."""
    dims = x.ndim - 2
    padded = np.pad(x, [(0, 0), (0, 0), *[(padding, padding)] * dims], constant_values=-np.inf if kind == "max" else 0)
    places = (np.array(padded.shape[2:]) - size) // stride + 1
    taps = [met for _, met in _taps(np.empty((0, 0, *[size] * dims)), places, stride, 1)]
    windows = np.stack([padded[met] for met in taps])
    result = windows.max(0) if kind == "max" else windows.mean(0)
    takes_part = (windows == result) | (kind != "max")

    def gradient_for(g):
        total = np.zeros(padded.shape)
        for met, share in zip(taps, takes_part / takes_part.sum(0)):
            total[met] += g * share
        return total[(..., *(slice(padding, padding + length) for length in x.shape[2:]))]

    return result, gradient_for
