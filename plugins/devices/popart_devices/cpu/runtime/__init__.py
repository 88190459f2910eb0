"""Running compiled programs: memory, the instruction table and the thread pool."""
