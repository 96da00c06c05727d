from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Order(_message.Message):
    __slots__ = ("start", "store_port", "limits", "unload", "weights", "prepare", "settle")
    START_FIELD_NUMBER: _ClassVar[int]
    STORE_PORT_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    UNLOAD_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    PREPARE_FIELD_NUMBER: _ClassVar[int]
    SETTLE_FIELD_NUMBER: _ClassVar[int]
    start: int
    store_port: int
    limits: bytes
    unload: bool
    weights: Weights
    prepare: Prepare
    settle: bool
    def __init__(self, start: _Optional[int] = ..., store_port: _Optional[int] = ..., limits: _Optional[bytes] = ..., unload: bool = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., prepare: _Optional[_Union[Prepare, _Mapping]] = ..., settle: bool = ...) -> None: ...

class Weights(_message.Message):
    __slots__ = ("source", "revision", "fingerprint")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    REVISION_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    source: str
    revision: str
    fingerprint: str
    def __init__(self, source: _Optional[str] = ..., revision: _Optional[str] = ..., fingerprint: _Optional[str] = ...) -> None: ...

class Prepare(_message.Message):
    __slots__ = ("id", "weights", "adapter_bytes")
    ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_BYTES_FIELD_NUMBER: _ClassVar[int]
    id: int
    weights: Weights
    adapter_bytes: int
    def __init__(self, id: _Optional[int] = ..., weights: _Optional[_Union[Weights, _Mapping]] = ..., adapter_bytes: _Optional[int] = ...) -> None: ...

class Prepared(_message.Message):
    __slots__ = ("id", "fingerprint", "failure")
    ID_FIELD_NUMBER: _ClassVar[int]
    FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    id: int
    fingerprint: str
    failure: str
    def __init__(self, id: _Optional[int] = ..., fingerprint: _Optional[str] = ..., failure: _Optional[str] = ...) -> None: ...

class Report(_message.Message):
    __slots__ = ("start", "addresses", "down", "failure", "out_of_memory", "hello", "token", "blocks", "prepared")
    START_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    DOWN_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    OUT_OF_MEMORY_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    PREPARED_FIELD_NUMBER: _ClassVar[int]
    start: int
    addresses: _containers.RepeatedScalarFieldContainer[str]
    down: bool
    failure: str
    out_of_memory: bool
    hello: Hello
    token: str
    blocks: int
    prepared: Prepared
    def __init__(self, start: _Optional[int] = ..., addresses: _Optional[_Iterable[str]] = ..., down: bool = ..., failure: _Optional[str] = ..., out_of_memory: bool = ..., hello: _Optional[_Union[Hello, _Mapping]] = ..., token: _Optional[str] = ..., blocks: _Optional[int] = ..., prepared: _Optional[_Union[Prepared, _Mapping]] = ...) -> None: ...

class Hello(_message.Message):
    __slots__ = ("host", "setup")
    class SetupEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    HOST_FIELD_NUMBER: _ClassVar[int]
    SETUP_FIELD_NUMBER: _ClassVar[int]
    host: int
    setup: _containers.ScalarMap[str, str]
    def __init__(self, host: _Optional[int] = ..., setup: _Optional[_Mapping[str, str]] = ...) -> None: ...
