"""How each library runs a workload. Each gives one or more calls that start from its own arrays; the best counts."""

import functools
import importlib
import math
import types

import numpy as np

from .workloads import Forms


def _with_gradients(workload, function, arrays):
    import torch

    tensors = [torch.from_numpy(x).requires_grad_(workload.backward) for x in arrays]
    if not workload.backward:
        return lambda: function(*tensors)
    return lambda: [result := function(*tensors), *torch.autograd.grad(result.sum(), tensors)]


def _lazy(package, workload, arrays):
    LazyTensor = importlib.import_module(f"{package}.{'torch' if workload.backward else 'numpy'}").LazyTensor

    def function(x, y, *others):
        return workload.lazy(LazyTensor(x[..., :, None, :]), LazyTensor(y[..., None, :, :]), LazyTensor, *others)

    return [_with_gradients(workload, function, arrays) if workload.backward else lambda: function(*arrays)]


def _forms(workload):
    """The direct form would hold M × N × D numbers wherever a compiler failed to fuse it."""
    return [Forms(True), Forms(False)] if workload.dimension <= 8 else [Forms(True)]


def compiled_torch(workload, arrays):
    import torch

    torch.compiler.reset()
    functions = [functools.partial(workload.dense, torch, forms) for forms in _forms(workload)]
    return [_with_gradients(workload, torch.compile(function, dynamic=False), arrays) for function in functions]


def jitted_jax(workload, arrays):
    import jax

    jax.config.update("jax_enable_x64", workload.dtype == "float64")
    xp = types.SimpleNamespace(
        exp=jax.numpy.exp, sqrt=jax.numpy.sqrt, logsumexp=jax.nn.logsumexp, softmax=jax.nn.softmax
    )
    placed = jax.device_put(arrays)

    def function(forms, *arrays):
        dense = functools.partial(workload.dense, xp, forms)
        if not workload.backward:
            return dense(*arrays)
        result, pull = jax.vjp(dense, *arrays)
        return [result, *pull(jax.numpy.ones_like(result))]

    jitted = [jax.jit(functools.partial(function, forms)) for forms in _forms(workload)]
    return [lambda call=call: jax.block_until_ready(call(*placed)) for call in jitted]


def _numba_loops(is_softmin, workload, arrays):
    import numba

    dimension, real = workload.dimension, np.dtype(workload.dtype).type

    @numba.njit(fastmath=True)
    def row(point, y, b):
        top, total = real(-1e30), real(0)
        for j in range(len(y)):
            d = real(0)
            for k in range(dimension):
                d += (point[k] - y[j, k]) * (point[k] - y[j, k])
            if is_softmin:
                score = b[j, 0] - real(20) * d
                if score > top:
                    total = total * math.exp(top - score) + real(1)
                    top = score
                else:
                    total += math.exp(score - top)
            else:
                total += math.exp(-d) * b[j, 0]
        return top + math.log(total) if is_softmin else total

    @numba.njit(parallel=True)
    def loops(x, y, b):
        result = np.empty((len(x), 1), x.dtype)
        for i in numba.prange(len(x)):
            result[i, 0] = row(x[i], y, b)
        return result

    return [lambda: loops(*arrays)]


def fused_attention(workload, arrays):
    import torch

    def attend(*tensors):
        return torch.nn.functional.scaled_dot_product_attention(*[x[None, None] for x in tensors], scale=1.0)[0, 0]

    return [_with_gradients(workload, attend, arrays)]


def faiss_search(workload, arrays):
    import faiss

    def indexed():
        index = faiss.IndexFlatL2(workload.dimension)
        index.add(arrays[1])
        return index.search(arrays[0], workload.neighbours)[1]

    return [indexed, lambda: faiss.knn(*arrays, workload.neighbours)[1]]


def scipy_tree(workload, arrays):
    from scipy.spatial import cKDTree

    return [lambda: cKDTree(arrays[1]).query(arrays[0], workload.neighbours, workers=-1)[1]]


def pykdtree_tree(workload, arrays):
    from pykdtree.kdtree import KDTree

    return [lambda: KDTree(arrays[1]).query(arrays[0], workload.neighbours)[1]]


PEERS = {
    "pairfold": functools.partial(_lazy, "pairfold"),
    "pykeops": functools.partial(_lazy, "pykeops"),
    "tuned pykeops": functools.partial(_lazy, "pykeops"),
    "torch.compile": compiled_torch,
    "JAX": jitted_jax,
    "Numba": functools.partial(_numba_loops, False),
    "Numba, online": functools.partial(_numba_loops, True),
    "fused attention": fused_attention,
    "Faiss": faiss_search,
    "cKDTree": scipy_tree,
    "pykdtree": pykdtree_tree,
}
