"""Says how work is divided: from a dry run of the compiler, or by measuring real steps."""
