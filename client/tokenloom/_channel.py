"""What both clients know about the connection."""

ADDRESS = "127.0.0.1:50051"
OPTIONS = (
    ("grpc.max_receive_message_length", -1),  # A long reply with alternatives is over gRPC's default of 4 MiB.
    # A unary call is silent until it ends. Pings tell a slow server from one that has gone.
    ("grpc.keepalive_time_ms", 30_000),
    ("grpc.http2.max_pings_without_data", 0),
)


def checked(address: str) -> str:
    if address.startswith(("http://", "https://")):
        raise ValueError(f"the address must be the gRPC port's host:port, such as {ADDRESS}, but is {address!r}")
    return address
