"""From a reduction to what a back end runs: hoisted values, loop stages and a work list."""
