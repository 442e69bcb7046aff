"""Sandboxes that have joined a private network reach each other as containers do."""

import errno
import os
import signal
from secrets import token_hex

import pytest

import fumehood
from support.common import eventually, output
from support.network import client, gateway_of, net, refusals

SERVE = """
server = socket.create_server((sys.argv[1], int(sys.argv[2])))
print(flush=True)
while True:
    sock, (caller, _) = server.accept()
    sock.sendall(f"{sys.argv[3]} {caller}".encode())
    sock.close()
"""
VISIT = """
try:
    show(rest(socket.create_connection((sys.argv[1], int(sys.argv[2])), timeout=20)))
except OSError as error:
    print(type(error).__name__, end="")
"""
DATAGRAMS = """
own = socket.socket(type=socket.SOCK_DGRAM)
own.bind(("0.0.0.0", 5353))
for host in sys.argv[1:]:
    for send in (own.sendto, lambda data, to: own.sendmsg([data], [], 0, to)):
        try:
            send(b"arrived", (host, 5353))
            print(own.recv(9).decode())
        except OSError as error:
            print(error.errno)
"""


def serve(box, port, name, address="0.0.0.0"):
    next(iter(box.start(client(SERVE, address, port, name)).output()))


def visit(box, host, port):
    return output(box.run(client(VISIT, host, port)))


@pytest.fixture
def member(sandbox):
    """Opens a sandbox in this test's own networks, and notes its address in the last."""
    prefix = token_hex()

    def make(*names, networks=("one",), keys=None):
        box = sandbox(keys or net())
        for network in networks:
            box.address = box.join(f"{prefix}.{network}", names=names)
        return box

    return make


def test_members_reach_each_other_by_name_and_address_on_any_port(member):
    web, db = member("web"), member("db", "postgres.example")
    assert visit(web, "db", 80) == "ConnectionRefusedError"

    serve(web, 80, "web")
    assert visit(web, "db", 80) == "ConnectionRefusedError"
    serve(db, 80, "db")
    serve(db, 54321, "high", "db")

    for host in ("db", "DB", "postgres.example", db.address):
        assert visit(web, host, 80) == f"db {web.address}"
    assert visit(web, "db", 54321) == f"high {web.address}"
    assert visit(db, "web", 80) == f"web {db.address}"
    assert visit(web, "web", 80) == f"web {web.address}"
    seen = {(it.action, it.target, it.reason) for it in web.events() if "db" in it.target}
    assert seen >= {
        ("resolve", "db", "network_link"),
        ("connect", "db:80", "unreachable"),
        ("connect", "db:80", "network_link"),
    }
    assert refusals(web) == []


def test_a_server_on_the_loopback_stays_private(member):
    web, db = member("web"), member("db")
    serve(db, 9000, "db", "127.0.0.1")

    assert visit(db, "localhost", 9000) == "db 127.0.0.1"
    assert visit(web, "db", 9000) == "ConnectionRefusedError"


def test_only_a_shared_network_connects(member):
    front = member("front", keys=net("@internet"))
    middle, back = member("middle", networks=("one", "two")), member("back", networks=("two",))
    serve(back, 80, "back")

    assert visit(middle, "back", 80) == f"back {middle.address}"
    assert visit(front, "back", 80) == "gaierror"
    assert visit(front, back.address, 80) == "OSError"
    assert {it.target for it in refusals(front)} == {"back", f"{back.address}:80"}


def test_a_member_gets_none_of_anothers_rules(member, http):
    inner, outer = member("inner"), member("outer", keys=net(f"api.test:{http.port}"))
    fetch = client(f"dial('http://api.test:{http.port}').sendall(b'x')")

    assert outer.run(fetch).exit_code == 0
    assert inner.run(fetch).exit_code != 0
    assert visit(inner, "outer", http.port) == "ConnectionRefusedError"


def test_a_deny_rule_applies_to_a_members_name_and_address(member):
    web, db = member("web", keys=net(deny=["db:80", "172.16.0.0/12"])), member("db")
    serve(db, 80, "db")
    serve(db, 81, "db")

    assert visit(web, "db", 81) == f"db {web.address}"
    assert visit(web, "db", 80) == visit(web, db.address, 80) == "ConnectionRefusedError"
    assert {(it.target, it.reason) for it in refusals(web)} == {("db:80", "network_deny")}
    assert [web.why("connect", f"db:{it}").decision for it in (80, 81)] == ["denied", "allowed"]


def test_a_datagram_to_another_member_fails_and_is_recorded(member):
    web, _ = member("web"), member("db")

    said = output(web.run(client(DATAGRAMS, "web", "db"))).split()

    assert said == ["arrived"] * 2 + [str(errno.ENETUNREACH)] * 2
    assert {(it.target, it.rule) for it in refusals(web)} == {
        ("db:5353", "a private network carries only TCP")
    }


def test_a_member_that_closes_is_gone(member):
    web, db = member("web"), member("db")
    serve(db, 80, "db")
    assert visit(web, "db", 80) == f"db {web.address}"

    db.close()

    assert visit(web, "db", 80) == "gaierror"
    assert visit(web, db.address, 80) == "OSError"


def test_membership_survives_a_snapshot_and_a_new_gateway(member, shared_daemon):
    web, db = member("web", keys=net() | {"mode": "overlay"}), member("db")
    serve(db, 80, "db")

    web.snapshot()
    assert visit(web, "db", 80) == f"db {web.address}"
    os.kill(gateway_of(shared_daemon).pid, signal.SIGKILL)
    eventually(lambda: visit(web, "db", 80) == f"db {web.address}")


@pytest.mark.parametrize(("network", "name"), [("", "a"), ("n", "localhost"), ("n", "10.0.0.1")])
def test_a_bad_name_is_refused(sandbox, network, name):
    with pytest.raises(fumehood.InvalidRequest):
        sandbox(net()).join(network, names=[name])
