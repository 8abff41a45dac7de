"""TFRecord framing with checked CRCs, and `tf.train.Example`, both without TensorFlow."""

import os
import struct
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c
from etils import epath
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

from awr_jax.errors import UserError

# The packages that ship this message import TensorFlow or PyTorch, which would slow the start of
# every Grain worker. This schema has only the fields in use, under their standard numbers.
_EXAMPLE_SCHEMA = """
name: "example.proto" syntax: "proto3"
message_type { name: "BytesList"
  field { name: "value" number: 1 type: TYPE_BYTES label: LABEL_REPEATED } }
message_type { name: "FloatList"
  field { name: "value" number: 1 type: TYPE_FLOAT label: LABEL_REPEATED } }
message_type { name: "Feature"
  field { name: "bytes_list" number: 1 type_name: "BytesList" }
  field { name: "float_list" number: 2 type_name: "FloatList" } }
message_type { name: "Features"
  field { name: "feature" number: 1 type_name: "FeatureEntry" label: LABEL_REPEATED }
  nested_type { name: "FeatureEntry" options { map_entry: true }
    field { name: "key" number: 1 type: TYPE_STRING }
    field { name: "value" number: 2 type_name: "Feature" } } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""
_pool = descriptor_pool.DescriptorPool()
_pool.Add(text_format.Parse(_EXAMPLE_SCHEMA, descriptor_pb2.FileDescriptorProto()))
Example: Any = message_factory.GetMessageClass(_pool.FindMessageTypeByName("Example"))


def frame_record(payload: bytes) -> bytes:
    """Returns the length of `payload` and `payload` itself, each followed by its CRC."""
    length = struct.pack("<Q", len(payload))
    return length + _compute_masked_crc(length) + payload + _compute_masked_crc(payload)


def scan_records(path: epath.Path) -> Iterator[tuple[int, bytes]]:
    """Yields the offset and the payload of each record in `path`."""
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        while (offset := file.tell()) < size:
            yield offset, _read_record(file, path)


def read_record_at(path: epath.Path, offset: int) -> bytes:
    with path.open("rb") as file:
        file.seek(offset)
        return _read_record(file, path)


def _read_record(file: IO[Any], path: epath.Path) -> bytes:
    def read_checked(size: int) -> bytes:
        content: bytes = file.read(size)
        if file.read(4) != _compute_masked_crc(content):
            raise UserError(
                f"{path} is corrupt or truncated. Delete it, and `awr priors` will export its "
                "records again."
            )
        return content

    (length,) = struct.unpack("<Q", read_checked(8))
    return read_checked(length)


def _compute_masked_crc(content: bytes) -> bytes:
    crc = google_crc32c.value(content)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
