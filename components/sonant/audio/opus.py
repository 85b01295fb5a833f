"""Ogg Opus decoding at the original sample rate, with the libopus bundled in PyAV.

The samples equal libsndfile's, in under half the time. FFmpeg's decoders output only 48 kHz.
"""

import ctypes
import functools
import importlib
from collections.abc import Iterable, Iterator

import numpy as np

from sonant.errors import SonantError

_REQUIRED_SYMBOLS = ("opus_decoder_get_size", "opus_decoder_init", "opus_decode_float")
_MAX_PACKET_MS = 120
_HEADER_SAMPLE_RATE = 48_000  # the unit of the header's sample counts, at any audio sample rate


@functools.cache
def load_libopus() -> ctypes.CDLL | None:
    """Resolve libopus through PyAV's handle, as its file name varies. On None, libsndfile decodes."""
    try:
        library = ctypes.CDLL(importlib.import_module("av._core").__file__)
    except (ImportError, OSError):
        return None
    return library if all(hasattr(library, name) for name in _REQUIRED_SYMBOLS) else None


def is_supported_header(header: bytes) -> bool:
    """Whether an `OpusHead` describes a single mono or stereo stream with no output gain."""
    return header.startswith(b"OpusHead") and header[16:19] == b"\0\0\0"


def decode_packets(
    packets: Iterable[bytes], header: bytes, rate: int, channels: int, length: int, block_samples: int
) -> Iterator[np.ndarray]:
    """Yield [samples, channels] blocks, without the pre-skip and the padding past the declared `length`."""
    library = load_libopus()
    assert library
    state = ctypes.create_string_buffer(library.opus_decoder_get_size(channels))
    if library.opus_decoder_init(state, rate, channels):
        raise SonantError("undecodable audio: the Opus header is corrupt")
    # libopus writes at most `capacity` samples per packet, and rejects a longer packet.
    capacity = rate * _MAX_PACKET_MS // 1000
    block = np.empty((block_samples + capacity, channels), np.float32)
    address, sample_stride = block.ctypes.data, block.strides[0]
    skip = int.from_bytes(header[10:12], "little") * rate // _HEADER_SAMPLE_RATE
    filled = 0
    for packet in packets:
        if not packet or packet.startswith((b"OpusHead", b"OpusTags")):
            continue
        if filled >= block_samples:
            yield block[skip:filled].copy()
            length, skip, filled = length - (filled - skip), 0, 0
        target = ctypes.c_void_p(address + filled * sample_stride)
        if (count := library.opus_decode_float(state, packet, len(packet), target, capacity, 0)) < 0:
            raise SonantError("undecodable audio: an Opus packet is corrupt")
        filled += count
    padding = filled - skip - length
    yield block[skip : filled - padding if 0 <= padding <= min(capacity, filled) else filled]
