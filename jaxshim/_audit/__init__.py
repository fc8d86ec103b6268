"""The audit: trace each body with the check off and on, run both, and compare."""
