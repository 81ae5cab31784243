"""Rewrites the table in operators.md from the sharding rules: `python docs/make_operators.py`.

Each call below is made in a dry run, once for each letter, with the dims that bear that letter cut over two ranks.
"""

import re
from collections import defaultdict
from pathlib import Path

import mpipar as mp

PAGE = Path(__file__).with_name("operators.md")
MARK = "<!-- Written by make_operators.py from here on. -->\n"
OPERAND = re.compile(r"(\w+)\[([a-z](?:, [a-z])*)\]")
DTYPES = {"index": mp.int64, "labels": mp.int64, "bits": mp.int32, "mask": mp.bool_}
SIZES = {"p": 3, "q": 3, "r": 3, "u": 80, "z": 80}

# Names of operators, and the arguments that each of them is called with.
SECTIONS = {
    "Element by element": [
        (
            "abs absolute negative sign square sqrt rsqrt exp expm1 log log1p log2 log10 sin cos tan tanh erf "
            "sinh cosh arcsin arccos arctan arcsinh arccosh arctanh floor ceil trunc round positive reciprocal "
            "deg2rad rad2deg spacing nan_to_num real imag conj angle copy ascontiguousarray",
            "x[i, j]",
        ),
        ("relu leaky_relu gelu silu sigmoid softplus dropout", "x[i, j]"),
        ("isnan isinf isfinite isposinf isneginf signbit logical_not", "x[i, j]"),
        ("add subtract multiply divide floor_divide remainder power maximum minimum", "x[i, j], y[j]"),
        ("arctan2 hypot copysign nextafter logaddexp", "x[i, j], y[j]"),
        ("equal not_equal less less_equal greater greater_equal isclose", "x[i, j], y[j]"),
        ("logical_and logical_or logical_xor bitwise_and bitwise_or bitwise_xor", "bits[i, j], bits[j]"),
        ("left_shift right_shift", "bits[i, j], bits[j]"),
        ("invert", "bits[i, j]"),
        ("where", "mask[i, j], x[i, j], y[j]"),
        ("select", "(mask[i, j],), (x[i, j],)"),
        ("polyval", "p[d], x[i, j]"),
        ("clip", "x[i, j], 0, 1"),
        ("astype", "x[i, j], mp.float16"),
    ],
    "Reductions and sorting": [
        ("sum mean var std prod max min argmax argmin any all logsumexp linalg.norm", "x[i, j], axis=1"),
        ("nansum nanmean nanvar nanstd nanprod nanmax nanmin nanargmax nanargmin", "x[i, j], axis=1"),
        ("ptp count_nonzero average trapezoid linalg.vector_norm", "x[i, j], axis=1"),
        ("cumsum cumulative_sum cumprod cumulative_prod unwrap", "x[i, j], axis=1"),
        ("sort argsort median nanmedian", "x[u, z], axis=1"),
        ("quantile percentile nanquantile nanpercentile", "x[u, z], 0.3, axis=1"),
        ("histogram", "x[i, j], 4, (0, 1)"),
        ("cov corrcoef", "x[v, n]"),
        ("top_k", "x[i, j], 2"),
        ("bincount", "index[i], minlength=4"),
        ("allclose array_equal", "x[i, j], y[i, j]"),
    ],
    "Products": [
        ("matmul", "x[b, m, k], y[b, k, n]"),
        ("grouped_matmul", "x[m, k], w[g, k, n], index[s]"),
        ("dot", "x[m, k], y[k, n]"),
        ("outer", "x[m], y[n]"),
        ("inner", "x[m, k], y[n, k]"),
        ("vdot vecdot", "x[b, k], y[b, k]"),
        ("cross", "x[b, p], y[b, p]"),
        ("kron", "x[i, j], y[m, n]"),
        ("convolve correlate", "x[w], y[q]"),
        ("tensordot", "x[m, j, k], y[j, k, n]"),
        ("einsum", "'bmk,nk->bmn', x[b, m, k], y[n, k]"),
        ("attention", "q[b, h, s, d], k[b, h, t, d], v[b, h, t, e]"),
    ],
    "Shapes": [
        ("reshape", "x[i, j, k], (-1, 8)"),
        ("flatten", "x[i, j, k], 1"),
        ("ravel transpose matrix_transpose squeeze tril triu atleast_1d atleast_2d atleast_3d", "x[i, j]"),
        ("swapaxes moveaxis", "x[i, j], 0, 1"),
        ("expand_dims flip", "x[i, j], axis=1"),
        ("broadcast_to", "x[i, j], (2, 8, 8)"),
        ("concatenate stack", "(x[i, j], y[i, j]), axis=1"),
        ("vstack hstack dstack column_stack", "(x[i, j], y[i, j])"),
        ("block", "list((x[i, j], y[i, j]))"),
        ("append", "x[i, j], y[i, j], axis=1"),
        ("insert", "x[i, j], 2, 0, axis=1"),
        ("unstack gradient", "x[i, j], axis=1"),
        ("resize", "x[i, j], (12, 8)"),
        ("broadcast_arrays", "x[i, j], y[j]"),
        ("meshgrid", "x[i], y[j]"),
        ("apply_along_axis", "mp.sum, 1, x[i, j]"),
        ("diag diagonal trace linalg.diagonal linalg.trace", "x[i, j]"),
        ("split array_split delete repeat roll diff", "x[i, j], 2, axis=1"),
        ("tile", "x[i, j], (1, 2)"),
        ("pad", "x[i, j], ((0, 0), (0, 2))"),
    ],
    "Lookups": [
        ("take", "x[v, d], index[b], axis=0"),
        ("take_along_axis", "x[b, v], index[b, k], axis=1"),
        ("one_hot", "index[b], 4"),
        ("ix_", "index[i], index[j]"),
        ("unravel_index", "index[b], (4, 5)"),
        ("searchsorted", "table[v], x[b]"),
        ("digitize isin", "x[b], table[v]"),
        ("interp", "x[b], points[v], values[v]"),
    ],
    "Fourier transforms and linear algebra": [
        ("fft.fft fft.ifft fft.rfft fft.irfft fft.hfft fft.ihfft", "x[i, j]"),
        ("fft.fft2 fft.ifft2 fft.rfft2 fft.irfft2", "x[b, i, j]"),
        ("fft.fftn fft.ifftn fft.rfftn fft.irfftn fft.fftshift fft.ifftshift", "x[i, j]"),
        ("linalg.solve", "a[b, m, n], y[b, m, k]"),
        ("linalg.inv linalg.cholesky linalg.det linalg.slogdet linalg.matrix_norm", "a[b, m, n]"),
        ("linalg.eigh linalg.eigvalsh linalg.eig linalg.eigvals", "a[b, m, n]"),
        ("linalg.matrix_power", "a[b, m, n], 2"),
    ],
    "Norms and losses": [
        ("softmax log_softmax l2_normalize", "x[b, d]"),
        ("layer_norm rms_norm", "x[b, d], scale[d]"),
        ("batch_norm", "x[n, c, h, w], scale[c]"),
        ("group_norm", "x[n, c, h, w], 2, weight[c]"),
        ("cross_entropy nll_loss", "x[b, v], labels[b]"),
        ("mse_loss l1_loss binary_cross_entropy_with_logits", "x[b, d], y[b, d]"),
    ],
    "Images": [
        ("conv1d", "x[n, c, w], weight[o, c, q]"),
        ("conv2d", "x[n, c, h, w], weight[o, c, p, q]"),
        ("conv3d", "x[n, c, d, h, w], weight[o, c, r, p, q]"),
        ("conv_transpose1d", "x[n, c, w], weight[c, o, q]"),
        ("conv_transpose2d", "x[n, c, h, w], weight[c, o, p, q]"),
        ("conv_transpose3d", "x[n, c, d, h, w], weight[c, o, r, p, q]"),
        ("max_pool1d avg_pool1d", "x[n, c, w], 2"),
        ("max_pool3d avg_pool3d", "x[n, c, d, h, w], 2"),
        ("max_pool2d avg_pool2d", "x[n, c, h, w], 2"),
        ("max_pool2d avg_pool2d", "x[n, c, h, w], 3, stride=1"),
        ("adaptive_avg_pool1d", "x[n, c, w], 3"),
        ("adaptive_avg_pool2d", "x[n, c, h, w], (1, 4)"),
        ("adaptive_avg_pool3d", "x[n, c, d, h, w], (None, 2, 2)"),
        ("interpolate", "x[n, c, h, w], scale_factor=2"),
        ("interpolate", "x[n, c, h, w], (16, 11), mode='bilinear'"),
    ],
}


DESCRIBED_IN_WORDS = (
    "nonzero flatnonzero argwhere unique unique_all unique_counts unique_inverse unique_values "
    "linalg.qr linalg.svd linalg.svdvals linalg.pinv linalg.lstsq linalg.matrix_rank linalg.cond"
)
"""The first need data. The others gather a triangle from each rank, which a row would show as a gather of the dim."""


def outcome(name: str, arguments: str, cut: str) -> str:
    """What cutting the dims called `cut` costs: "free", "pending", or the kinds of the collectives."""
    with mp.dry_run(2):
        mesh = mp.make_mesh(ranks=2)

        def operand(label: str, letters: list[str]) -> mp.Tensor:
            placement = mp.Shard(letters.index(cut)) if cut in letters else mp.Replicate()
            shape = [SIZES.get(letter, 8) for letter in letters]
            return mp.zeros(shape, DTYPES.get(label), mesh=mesh, placements=[placement])

        code = OPERAND.sub(lambda match: f"operand({match[1]!r}, {match[2].split(', ')})", arguments)
        with mp.record_collectives() as log:
            results = eval(f"mp.{name}({code})", {"mp": mp, "operand": operand})
        first = results[0] if isinstance(results, tuple | list) else results
        kinds = " and ".join(dict.fromkeys(entry.kind.replace("_", "-") for entry in log))
        return kinds or ("pending" if mp.Partial() in first.placements else "free")


def cells(name: str, arguments: str) -> str:
    """The last three cells of an operator's row."""
    letters = defaultdict(list)
    for letter in dict.fromkeys(letter for _, dims in OPERAND.findall(arguments) for letter in dims.split(", ")):
        letters[outcome(name, arguments, letter)].append(letter)
    free, pending = (", ".join(letters.pop(key, [])) for key in ("free", "pending"))
    others = "; ".join(f"{', '.join(found)}: {kinds}" for kinds, found in letters.items())
    return f"{free} | {pending} | {others}"


def page() -> str:
    """The page as it should be."""
    lines = []
    for title, calls in SECTIONS.items():
        lines += [f"\n### {title}\n", "| Operators | Arguments | Free | Pending sum | Communicates |", "|---" * 5 + "|"]
        for names, arguments in calls:
            alike = defaultdict(list)
            for name in names.split():
                alike[cells(name, arguments)].append(f"`{name}`")
            lines += [f"| {', '.join(found)} | `{arguments}` | {row} |" for row, found in alike.items()]
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page())
