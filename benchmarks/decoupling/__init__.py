"""Sets the open readings of Space Decoupling against Table 1 of the paper's supplement."""
