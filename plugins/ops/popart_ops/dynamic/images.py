"""ImageDecoder, which needs Pillow."""

import io
from functools import partial

import numpy as np

from popart.array import Array, host_call
from popart.plugin import INT64, NDArray, PopartError, Scope, TensorType, Value, op
from popart_ops.common import one_of


def _decode(pixel_format: str, encoded: NDArray, *, only_size: bool = False) -> NDArray:
    from PIL import Image

    with Image.open(io.BytesIO(encoded.tobytes())) as image:
        if only_size:
            return np.array([image.height, image.width])
        if pixel_format == "Grayscale":
            return np.asarray(image.convert("L"))[..., None]
        return np.asarray(image.convert("RGB"))[..., :: -1 if pixel_format == "BGR" else 1]


@op("ImageDecoder", since=20)
def image_decoder(encoded: Value, *, pixel_format: str = "RGB", scope: Scope) -> list[Value]:
    if encoded.dtype != np.uint8:
        raise PopartError(f"needs the bytes of a file as uint8, got {encoded}")
    decode = partial(_decode, one_of("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale")))

    def size(x: Array) -> list[Array]:
        return host_call(partial(decode, only_size=True), [x], [TensorType((2,), INT64)])

    height, width = scope.known(*scope.apply("size", size, [encoded]))[0].tolist()
    pixels = TensorType((height, width, 1 if pixel_format == "Grayscale" else 3), encoded.dtype)
    return scope.apply("pixels", lambda x: host_call(decode, [x], [pixels]), [encoded])
