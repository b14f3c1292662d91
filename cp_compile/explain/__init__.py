"""A dry run of the compiler, and its report."""
