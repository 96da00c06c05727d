"""Reads a GGUF model's header with the format's own library."""

import struct
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from tokenloom_common.errors import FatalError, one_line
from tokenloom_model.checkpoints import model_folder
from tokenloom_model.gguf import names
from tokenloom_model.gguf.header import Header, Place


class _Reader(gguf.GGUFReader):
    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        """The library makes several arrays for each item of a list, and so takes 12 s over Qwen's vocabulary."""
        if raw_type != gguf.GGUFValueType.ARRAY or self.byte_order != "I":
            return super()._get_field_parts(orig_offs, raw_type)
        data, at = self.data.data, orig_offs + 12
        item, count = struct.unpack_from("<IQ", data, orig_offs)
        if count > len(data):
            raise ValueError("a list is longer than the file")
        if item == gguf.GGUFValueType.STRING:
            items = []
            for _ in range(count):
                start, at = at + 8, at + 8 + struct.unpack_from("<Q", data, at)[0]
                items.append(str(data[start:at], "utf-8", "replace"))
        else:
            numbers = np.frombuffer(data, self.gguf_scalar_to_np[item], count, at)
            items, at = numbers.tolist(), at + numbers.nbytes
        return at - orig_offs, [_Items(items, at - orig_offs)], [0], [gguf.GGUFValueType.ARRAY, item]


class _Items(NamedTuple):
    """In place of a field's arrays."""

    values: list[Any]
    nbytes: int


def read_header(path: Path) -> Header:
    """`path` is any of the model's files."""
    paths = [path.with_name(name) for name in names.parts(path.name)]
    if missing := next((one for one in paths if not one.is_file()), None):
        raise FatalError(f"{missing} is missing, and is a part of {path.name}")
    headers = list(map(read_file, paths))
    if (count := headers[0].metadata.get("split.count") or 1) != len(paths):
        raise FatalError(f"{path} is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf")
    return Header(paths[0], headers[0].metadata, {name: one for part in headers for name, one in part.places.items()})


def read_file(path: Path) -> Header:
    try:
        reader = _Reader(path)
        if reader.byte_order != "I":
            raise FatalError(f"{path} is big-endian")
        fields = reader.fields.items()
        metadata = {
            name: last.values if isinstance(last := one.parts[-1], _Items) else one.contents() for name, one in fields
        }
    except (OSError, ValueError, LookupError, OverflowError, struct.error) as error:
        if "GGMLQuantizationType" in str(error):
            raise FatalError(f"{path} has a tensor of a type that Tokenloom does not know: {one_line(error)}") from None
        cause = "it ends too early" if "cannot reshape" in str(error) else one_line(error)
        raise model_folder.damaged(path, cause) from None
    places = {
        one.name: Place(path, one.data_offset, one.n_bytes, one.tensor_type.name, tuple(one.shape[::-1].tolist()))
        for one in reader.tensors
    }
    return Header(path, metadata, places)
