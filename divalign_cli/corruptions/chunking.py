"""Split arrays into chunks whose temporary arrays fit in the CPU cache.

An image-sized temporary is also newly allocated memory, whose page faults can cost more than the
arithmetic.
"""

_CHUNK_ELEMENT_COUNT = 1 << 15


def split_into_chunks(element_count: int, chunk_size: int = _CHUNK_ELEMENT_COUNT) -> list[slice]:
    """Return consecutive slices of up to `chunk_size` that cover `element_count` elements."""
    return [
        slice(start, min(start + chunk_size, element_count))
        for start in range(0, element_count, chunk_size)
    ]


def split_into_row_chunks(shape: tuple[int, ...]) -> list[slice]:
    """Return row slices, in multiples of 16 because NumPy's FFT processes several rows at once."""
    return split_into_chunks(shape[0], 16 * max(1, _CHUNK_ELEMENT_COUNT // (16 * shape[1])))
