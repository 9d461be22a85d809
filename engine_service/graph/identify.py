"""Says what a file is when it is not an ONNX model."""

import zipfile
from pathlib import Path

from engine_service.errors import ServiceError

_PYTORCH = ("a PyTorch checkpoint", "Load it in PyTorch and export it with torch.onnx.export.")
_ENGINE = ("a TensorRT engine, which is a build's result", "Upload the ONNX model that it was built from.")
_COMPRESSED = ("compressed", "Unpack it and upload the .onnx file, or send a zip or tar archive that holds one.")
_BY_MAGIC = {
    b"version https://git-lfs": ("a Git LFS pointer", "Run `git lfs pull` and upload the real file."),
    b"ftrt": _ENGINE,
    b"ptrt": _ENGINE,
    b"vtrt": _ENGINE,
    b"\x80\x02": _PYTORCH,
    b"\x80\x03": _PYTORCH,
    b"\x80\x04": _PYTORCH,
    b"\x80\x05": _PYTORCH,
    b"\x89HDF": ("a Keras HDF5 file", "Convert it with tf2onnx."),
    b"GGUF": ("a GGUF file", "Export the original model to ONNX."),
    b"\x93NUMPY": ("a NumPy array", "Upload the .onnx file; arrays go in as samples."),
    b"\x1f\x8b": _COMPRESSED,
    b"\x28\xb5\x2f\xfd": _COMPRESSED,
    b"\xfd7zXZ": _COMPRESSED,
    b"7z\xbc\xaf": _COMPRESSED,
}
_DOWNLOAD_AGAIN = "Download the model again from its raw file link, signing in if the site needs it."
_EXPORT = "Export the model to ONNX and upload the .onnx file."


def not_onnx(path: Path) -> ServiceError:
    what, hint = _identify(path)
    return ServiceError("not-onnx", f"The file is not an ONNX model: it is {what}.", hint)


def _identify(path: Path) -> tuple[str, str]:
    with path.open("rb") as file:
        head = file.read(4096)
    if not head:
        return "empty", "Check that the export or download finished, and upload the file again."
    for magic, verdict in _BY_MAGIC.items():
        if head.startswith(magic):
            return verdict
    if head.startswith(b"PK"):
        return _identify_zip(path)
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    if text.startswith(b"<"):
        return ("an HTML web page" if b"html" in text else "an HTML or XML document"), _DOWNLOAD_AGAIN
    if head[4:8] == b"TFL3":
        return "a TensorFlow Lite model", "Convert it with tf2onnx."
    if head[4:8] == b"ORTM":
        return "in ONNX Runtime's .ort format", "Upload the .onnx file that it was made from."
    if head[8:10] == b'{"':
        return "a safetensors file, which holds weights but no graph", _EXPORT
    if head[0] == 0x08 and head[2:3] in (b"\x12", b"\x1a", b"\x22", b"\x28", b"\x32", b"\x3a"):  # ir_version, a field
        size_bytes = path.stat().st_size
        if size_bytes >= 2**31:
            return "over protobuf's limit of 2 GB", "Save it with its weights as external data."
        return (
            f"truncated or damaged (it starts like one, but its {size_bytes} bytes do not parse)",
            "Copy or download it again in binary mode, and compare its size with the original's.",
        )
    if head.isascii():
        return f"text that starts {head[:60].decode()!r}", _DOWNLOAD_AGAIN
    return "of a kind not known here", _EXPORT


def _identify_zip(path: Path) -> tuple[str, str]:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, ValueError, NotImplementedError):
        return "a truncated zip archive or PyTorch checkpoint", "Copy it again in full. " + _EXPORT
    if any(name.endswith(".pkl") for name in names):
        return _PYTORCH
    return "a zip archive with no .onnx file in it", _EXPORT
