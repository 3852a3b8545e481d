"""What a sync reads, remembers and commits. No I/O."""
