"""Products of transformed tiles, on Winograd's matrices or Fourier's, and their guards."""
