"""The layout of optimizer state that is split over the data axis."""

from mpipar._base.errors import ShardingError
from mpipar._sharding.layout import Layout, TensorType


def split_over(type: TensorType, axis_name: str | None) -> Layout:
    """The layout of `type`, also cut over a mesh axis: on a dim that is still whole, or else nested innermost."""
    layout = type.layout.settled
    if axis_name is None:
        return layout
    if axis_name not in layout.grid.names:
        raise ShardingError(
            f"cannot split {type} over {axis_name!r}: it lies on {layout.grid}, which has no such axis; "
            "lay the parameters out first, with mp.parallelize(model, mesh, plan)"
        )
    axis = layout.grid.axis(axis_name)
    count = layout.grid.shape[axis]
    if axis in layout.cut_axes or not type.ndim:
        return layout
    whole = [dim for dim, axes in enumerate(layout.real_dims) if not axes and type.shape[dim] >= count]
    even = [dim for dim in whole if type.shape[dim] % count == 0 or type.shape[dim] >= 16 * count]
    longest = max(whole or range(type.ndim), key=lambda dim: type.shape[dim] / layout.grid.count(layout.dims[dim]))
    return layout.nested(even[0] if even else longest, (axis,))
