"""Small steps that the functions share, in the part of Python that TorchScript takes."""

from torch import Tensor


def broadcast(src: Tensor, other: Tensor, dim: int) -> Tensor:
    """The index `src`, expanded to `other`. A 1-D one lies along `dim`, and any other gains trailing axes."""
    leading = (dim + other.dim() if dim < 0 else dim) if src.dim() == 1 else 0
    for _ in range(leading):
        src = src[None]
    for _ in range(other.dim() - src.dim()):
        src = src[..., None]
    return src.expand_as(other)


def written(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    if out.shape != result.shape or out.dtype != result.dtype:
        raise ValueError("`out` must have the result's shape and dtype")
    return out.copy_(result)


def known(reduce: str, has_product: bool) -> str:
    if reduce not in ["sum", "add", "mean", "min", "max"] and not (has_product and reduce == "mul"):
        raise ValueError("there is no such reduction: " + reduce)
    return reduce
