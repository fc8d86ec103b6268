"""JAX as jaxshim sees it: its private names, its version differences, and its jaxprs."""
