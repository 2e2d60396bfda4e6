"""Products of quantized weights on a CPU, in integers.

The weights lie in *panels*, each of as many outputs as two vectors have lanes of 32 bits. A panel
has block after block, and a block its planes, so it is read front to back. A lane holds one
output's codes for four inputs, so no sum crosses lanes.

The inputs are first rounded to bytes, with a scale for each block. A *tile* then multiplies a few
rows by one panel, with its sums in registers.
"""
