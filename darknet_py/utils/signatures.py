"""Recognizing the file types that users pass by mistake in place of a cfg or weights file."""

_SIGNATURES = {
    b"PK\3\4": "a zip archive or a PyTorch checkpoint (which `darknet-py convert` reads)",
    b"\x80\2": "a pickle or an old PyTorch checkpoint (which `darknet-py convert` reads)",
    b"\x80\4": "a pickle",
    b"\x1f\x8b": "a gzip archive",
    b"7z\xbc\xaf": "a 7z archive",
    b"Rar!": "a RAR archive",
    b"\x89HDF": "a Keras (HDF5) model",
    b"\x89PNG": "a PNG image",
    b"\xff\xd8\xff": "a JPEG image",
    b"version https://git-lfs": "a Git LFS pointer (`git lfs pull` fetches the file)",
}


def detect_file_type(prefix: bytes) -> str | None:
    """Describe the file type whose signature begins `prefix`, or return None."""
    return next((file_type for signature, file_type in _SIGNATURES.items() if prefix.startswith(signature)), None)
