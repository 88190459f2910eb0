"""From primitives to loop nests over strided buffers."""
