"""How jaxshim hooks `check_vma`, which keeps the varying axes in each type from JAX 0.6."""
