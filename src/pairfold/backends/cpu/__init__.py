"""The CPU back end: explicit vector code through LLVM, run on all cores."""
