"""Long kernels on few channels: y = IFFT(Σ_c FFT(x) * conj(FFT(w))), tile by tile.

A tile's window and the kernel are both flattened, with the window's pitches. Their correlation
then holds the tile's outputs at the same pitches, whatever the number of axes. What wraps around
the transform's end meets only zeros, or places that are no outputs.
"""
