"""From a lazy tensor and a request to a spec and its arrays, and from the engine's outputs to the user's."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import Any

from ..formula.registry import ShapeError
from ..plan.ranges import ABSENT_SHAPE
from ..reductions import derivatives
from ..reductions.monoid import NOWHERE
from ..reductions.reduction import SPEC_VERSION, pair_shape
from .core import LazyCore
from .library import FLOATS, INTEGERS, REAL_PART, WEAK, Array, Library
from .request import INDICES, REDUCTIONS, VALUES, Request
from .term import Flat, Leaf, Term, flatten

# Up to this width, the derivative of a minimum gathers a point for each component.
_WIDEST_GATHERED = 16


def flatten_request(term: Term, request: Request, unused: Sequence[Term] = ()) -> Flat:
    """`unused` are variables that set the sizes even if the formula does not read them."""
    term = Term("negative;;", (term,)) if REDUCTIONS[request.name].negated else term
    return flatten([term] if request.weight is None else [term, request.weight], unused)


def laid_out(library: Library, array: Array, category: int) -> Array:
    """An array of shape (batch..., points, width), or (batch..., width) for a parameter, in the engine's layout."""
    array = (
        array[..., None, :] if category == 0 else array[..., None, :, :] if category == 1 else array[..., None, None, :]
    )
    return library.as_real(array) if library.dtype_of(array) in REAL_PART else array


def leaf_array(library: Library, leaf: Leaf) -> Array:
    array, category, width, _ = leaf.term.data
    if array.ndim < 3:
        array = array.reshape(-1) if category == 2 else array
        array = laid_out(library, array, leaf.category)
    else:
        array = array if leaf.category == category else array.swapaxes(-2, -3)
        array = array if array.shape[-1] == width else library.as_real(array)
    return array


def _mask_arrays(library: Library, ranges: Any, like: Array) -> list[Array]:
    if not isinstance(ranges, (tuple, list)) or len(ranges) not in (3, 6):
        raise ValueError(f"ranges must be a tuple of 6 integer arrays, or of the first 3, not {ranges!r:.80}")
    arrays = []
    for half in (ranges[:3], ranges[3:]):
        if all(entry is None for entry in half):
            arrays += [library.zeros(ABSENT_SHAPE, "int64", like)] * 3
            continue
        for entry in half:
            array = library.adopt(entry)
            found = type(entry).__name__ if array is None else library.dtype_of(array)
            # A half that is never read may hold empty stand-ins of any dtype.
            if array is None or (found not in INTEGERS and math.prod(array.shape)):
                raise ValueError(f"ranges[{len(arrays)}] must be a {library.name} array of integers, not {found}")
            arrays.append(array)
    return arrays


def _precision(dtype: str, accumulator: str) -> str:
    if accumulator != "auto" and accumulator != dtype and FLOATS.index(accumulator) < max(FLOATS.index(dtype), 2):
        raise ValueError(f"dtype_acc={accumulator!r} is narrower than the {dtype} data; use 'auto' or a wider dtype")
    return "float64" if "float64" in (dtype, accumulator) else "float32"


def make_spec(flat: Flat, engine: str, request: Request, precision: str) -> str:
    options = f"'axis': {request.axis}, 'precision': '{precision}'"
    options += f", 'count': {request.ranks}" if request.ranks else ""
    options += ", 'compensated': True" if request.options.sum_scheme == "kahan_scheme" else ""
    options += ", 'ranged': True" if request.options.ranges is not None else ""
    roots = " ".join([str(root) for root in flat.roots])
    return "\n".join([SPEC_VERSION, *flat.lines, engine + ";{" + options + "};" + roots])


def pairs_spec(spec: str) -> str:
    return derivatives.at_selected_pairs(spec)


def indices_spec(spec: str, ranks: int) -> str:
    return derivatives.at_selected_indices(spec, ranks)


def _selected_terms(
    library: Library, spec: str, arrays: list[Array], indices: Array, request: Request, width: int
) -> Array:
    """The terms at `indices`, computed again so that the library differentiates them."""
    axis, options = request.axis, request.options
    count = pair_shape([x.shape for x in arrays])[-1 if axis else -2]

    def along(x: Array, category: int) -> Array:
        return x[..., None, :, :] if category else x[..., None, :]

    if width > _WIDEST_GATHERED:
        positions = along(library.arange(count, indices)[:, None], axis)
        spec = indices_spec(spec, max(request.ranks, 1))
        ranks = library.reduce(spec, [*arrays, indices, positions], options.backend, options.device_id)
        return library.where(indices != NOWHERE, library.concatenate(ranks, -1), math.inf)

    # Each selected entry of a row becomes one entry of a new, last batch axis.
    chosen = (indices[..., 0, :] if axis else indices[..., 0, :, :]).swapaxes(-1, -2)
    found = chosen != NOWHERE
    *batch, entries, rows = chosen.shape
    chosen = library.where(found, chosen, 0).reshape(*batch, entries * rows)
    gathered = []
    for x in arrays:
        if x.shape[-2 if axis else -3] == 1:
            gathered.append(x[..., None, :, :, :])
        else:
            points = library.take_points(x[..., 0, :, :] if axis else x[..., 0, :], chosen)
            gathered.append(along(points.reshape(*batch, entries, rows, x.shape[-1]), 1 - axis))
    component = (library.arange(entries, indices) % width).reshape(entries, 1, 1, 1)
    arguments = [*gathered, component, along(found[..., None], 1 - axis)]
    (terms,) = library.reduce(pairs_spec(spec), arguments, options.backend, options.device_id)
    terms = library.where(found, terms.reshape(*batch, entries, rows), math.inf)
    return along(terms.swapaxes(-1, -2), 1 - axis)


def _write_out(library: Library, out: Any, result: Array) -> Array:
    target = library.adopt(out)
    found = (type(out).__name__,) if target is None else (tuple(target.shape), library.dtype_of(target))
    if found != (tuple(result.shape), library.dtype_of(result)):
        raise ShapeError(
            f"out must be an array of shape {tuple(result.shape)} and dtype {library.dtype_of(result)}, not {found}"
        )
    library.copy_into(target, result)
    return out


def result_dtype(library: Library, dtype: str | None) -> str:
    plain = dtype and dtype.lstrip(WEAK)
    return plain if plain is not None and plain in FLOATS else library.default_float()


def arguments(library: Library, flat: Flat, arrays: list[Array]) -> list[Array]:
    """The arrays of the leaves, followed by the numbers."""
    floats = [library.scalars(flat.floats, "float64")] if flat.floats else []
    return [*arrays, *floats, *([library.scalars(flat.integers, "int64")] if flat.integers else [])]


def execute(x: LazyCore, request: Request, flat: Flat, arrays: list[Array], dtype: str | None) -> Any:
    """Reduce `x`, given an array in the engine's layout for each leaf of `flat` and then any that only set sizes."""
    library, family, options, axis = x._library, REDUCTIONS[request.name], request.options, request.axis
    dtype = result_dtype(library, dtype)
    precision = _precision(dtype, options.dtype_acc)
    arrays = arguments(library, flat, arrays)
    mask = [] if options.ranges is None else _mask_arrays(library, options.ranges, arrays[0])
    recomputes = family.selects and VALUES in family.returns and library.is_differentiated(arrays)
    spec = make_spec(flat, "argmin" if recomputes and family.engine == "min" else family.engine, request, precision)
    outputs = library.reduce(spec, [*arrays, *mask], options.backend, options.device_id)

    results = {VALUES: outputs[0]}
    if family.engine == "shifted_sum":
        results[VALUES] = library.concatenate(outputs[::-1], -1)
    if family.selects:
        candidates = pair_shape([array.shape for array in arrays])[-1 if axis else -2]
        is_short = candidates < max(request.ranks, 1)
        if is_short and (request.ranks or INDICES in family.returns):
            warnings.warn(
                f"{request.name} asks for K={max(request.ranks, 1)} of only N={candidates} points; "
                "the missing entries have infinite values and index 0",
                stacklevel=4,
            )
        if recomputes and candidates:
            results[VALUES] = _selected_terms(library, spec, arrays, outputs[1], request, x._width)
        if INDICES in family.returns:
            results[INDICES] = library.where(outputs[1] == NOWHERE, 0, outputs[1]) if is_short or mask else outputs[1]
    if VALUES in family.returns:
        values = -results[VALUES] if family.negated else results[VALUES]
        wanted = "float32" if x.is_complex and dtype != "float64" else dtype
        values = values if wanted == precision else library.cast(values, wanted)
        results[VALUES] = library.as_complex(values) if x.is_complex else values

    shaped = []
    for name in family.returns:
        result = results[name]
        features = (request.ranks, x._width) if request.ranks and x._width > 1 else (result.shape[-1],)
        shaped.append(result.reshape(*result.shape[:-3], result.shape[-3 if axis else -2], *features))
    if len(shaped) > 1:
        return tuple(shaped)
    return shaped[0] if options.out is None else _write_out(library, options.out, shaped[0])
