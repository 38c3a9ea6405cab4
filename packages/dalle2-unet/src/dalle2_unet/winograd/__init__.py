"""3x3 convolutions in a quarter of the multiplications, on a CPU in fp32 (Lavin and Gray, 2016).

Tiles and kernel are transformed so that convolving them is one matrix product per position in a tile.
"""
