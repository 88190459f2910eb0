"""Maps a graph's primitives onto tiles, as a program for the simulator."""
