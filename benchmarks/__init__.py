"""jax_moe beside its peers and the hardware's limits; see docs/benchmarks.md."""
