"""What runs a reduction: the reference evaluator and the CPU compiler."""
