"""From a loop nest to LLVM IR that is already vectorised, and from there to machine code."""
