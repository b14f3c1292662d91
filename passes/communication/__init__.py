"""Orders, buckets and overlaps the collectives of a partitioned graph."""
