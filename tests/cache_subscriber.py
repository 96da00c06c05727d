"""A reader of cache events that follows llm-d's rules, and refuses whatever llm-d would silently drop."""

import msgpack
import zmq

from servers import eventually


class Index:
    """It knows a block by its path: the model's name, the salt, and the token ids up to the block's end."""

    def __init__(self):
        self.paths = {}  # By hash.
        self.clearings = self.removals = 0

    def apply(self, model, events):
        for kind, *fields in events:
            if kind == "BlockStored":
                self._store(model, *fields)
            elif kind == "BlockRemoved":
                for hash in fields[0]:
                    del self.paths[hash]
                    self.removals += 1
            else:
                assert (kind, fields) == ("AllBlocksCleared", [])
                self.paths, self.clearings = {}, self.clearings + 1

    def _store(self, model, hashes, parent, ids, size, _, medium, adapter, extra_keys):
        assert (size, medium) == (16, "GPU")
        assert len(ids) in (0, 16 * len(hashes))
        path = self.paths[parent] if parent else (adapter or model, extra_keys[0][0] if extra_keys else "")
        for at, hash in enumerate(hashes):
            assert hash >= 2**32
            assert hash not in self.paths
            self.paths[hash] = path = (*path, *ids[16 * at : 16 * at + 16])

    def hit(self, model, ids, salt=""):
        """How many of these tokens llm-d would expect to be cached."""
        known, length = set(self.paths.values()), 0
        while length + 16 <= len(ids) and (model, salt, *ids[: length + 16]) in known:
            length += 16
        return length


class Subscriber(Index):
    def __init__(self, endpoint=None, **options):
        """Without an endpoint, it listens."""
        super().__init__()
        self.socket = zmq.Context.instance().socket(zmq.SUB)
        for name, value in {"linger": 0, "subscribe": b"kv@", **options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(endpoint) if endpoint else self.socket.bind("tcp://127.0.0.1:0")
        self.endpoint = self.socket.last_endpoint.decode()
        self.topic, self.heard, self._next = None, b"", None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def read(self):
        """All that has arrived."""
        while self.socket.poll(0):
            topic, number, payload = self.socket.recv_multipart()
            assert self._next in (None, int.from_bytes(number)), "a message is missing"
            self.topic, self._next = topic.decode(), int.from_bytes(number) + 1
            self.heard += topic + payload
            _, events, _ = msgpack.unpackb(payload)
            if self.clearings or events[0] == ["AllBlocksCleared"]:  # It may have joined in mid-stream.
                self.apply(self.topic.split("@")[2], events)

    def until(self, condition):
        return eventually(lambda: self.read() or condition())
