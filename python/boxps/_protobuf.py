"""Message classes made at run time, so that no generated code ties us to one protobuf release."""

from functools import cache
from typing import Any


@cache
def message_class(descriptor: str, name: str) -> Any:
    """`descriptor` is a `FileDescriptorProto` in the text format."""
    from google.protobuf import descriptor_pb2, message_factory, text_format

    file = text_format.Parse(descriptor, descriptor_pb2.FileDescriptorProto())
    return message_factory.GetMessages([file])[name]
