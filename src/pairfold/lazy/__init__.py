"""LazyTensor and what is built on it, written once for every array library."""
