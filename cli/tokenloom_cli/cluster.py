"""Where this host stands among several."""

import ipaddress
import socket

import psutil

from tokenloom_cli.settings import Settings
from tokenloom_common.config import Cluster
from tokenloom_common.errors import FatalError
from tokenloom_server.config import Network

_SHORTEST_SECRET = 16


def of(settings: Settings) -> Cluster | None:
    """None on one host, where a stray MASTER_ADDR then does no harm."""
    hosts, secret = settings.num_hosts, (settings.cluster_secret or "").strip()
    if settings.host_rank >= hosts:
        raise FatalError(f"--host-rank is {settings.host_rank}, but must be below --num-hosts, which is {hosts}")
    if hosts == 1:
        return None
    if settings.num_shard % hosts:
        raise FatalError(f"--num-shard counts the shards of all {hosts} hosts, so it must be a multiple of {hosts}")
    if not settings.master_addr:
        raise FatalError("several hosts need --master-addr, the first host's address")
    if settings.master_addr.count(":") == 1 or "]:" in settings.master_addr:
        raise FatalError("--master-addr takes only a name or an address; give the port as --master-port")
    if len(secret) < _SHORTEST_SECRET:
        raise FatalError(f"several hosts need the same --cluster-secret, of at least {_SHORTEST_SECRET} characters")
    return Cluster(hosts, settings.host_rank, settings.master_addr.strip("[] "), settings.master_port, secret)


def own_ranks(settings: Settings) -> range:
    each = settings.num_shard // settings.num_hosts
    return range(settings.host_rank * each, (settings.host_rank + 1) * each)


def network(cluster: Cluster, store_port: int) -> Network:
    """Looked up for each start, since the first host's name may have moved to another address."""
    try:
        family, kind, _, _, leader = socket.getaddrinfo(cluster.address, cluster.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(leader)  # It sends nothing, and only picks the route.
            own = probe.getsockname()[0]
    except OSError as error:
        raise FatalError(f"--master-addr {cluster.address} cannot be reached: {error.strerror}") from None
    interfaces = (name for name, held in psutil.net_if_addrs().items() if any(one.address == own for one in held))
    interface = "lo" if ipaddress.ip_address(own).is_loopback else next(interfaces, None)
    if interface is None:
        raise FatalError(f"no network interface has {own}, from which --master-addr is reached")
    store_address = str(leader[0]) if cluster.host else own
    return Network(own, interface, store_address, store_port, cluster.host > 0, cluster.token("steps"))
