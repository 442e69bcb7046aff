"""Which names, addresses and ports a sandbox can reach."""

import pytest

from support import mocks
from support.common import output
from support.network import client, curl, net, refusals, talk


@pytest.mark.parametrize("name", ["notallowed.test", "allowed.test.other.test", "a.allowed.test"])
def test_only_the_allowed_name_is_found(sandbox, http, name):
    box = sandbox(net(f"allowed.test:{http.port}"))

    assert box.run(curl(http.url(name))).exit_code == 6
    assert not http.connections
    assert {(event.action, event.target, event.advice) for event in refusals(box)} == {
        ("resolve", name, f"allow it with --net {name}")
    }
    assert output(box.run(curl(http.url("ALLOWED.test.")))) == "hello"


def test_another_port_and_the_hosts_loopback_are_out_of_reach(sandbox, http, stack):
    other = stack.enter_context(mocks.Web())
    box = sandbox(net(f"allowed.test:{http.port}"))

    assert output(box.run(curl(http.url()))) == "hello"
    assert box.run(curl(other.url())).exit_code == 7
    assert box.run(curl(http.url("127.0.0.1"))).exit_code == 7
    assert (http.connections, other.connections) == (1, 0)


def test_malformed_labels_do_not_resolve(sandbox, http):
    source = r"""
sock = socket.socket(type=socket.SOCK_DGRAM)
for name in (b"\7allowed\4test", b"\x08allowed\0\4test", b"\x0callowed.test", b"\7allowed\5test."):
    sock.sendto(b"id\1\0\0\1" + bytes(6) + name + b"\0\0\1\0\1", ("127.0.0.53", 53))
    print(sock.recv(512)[3] & 15, end="")
"""
    assert output(sandbox(net("*")).run(client(source))) == "0333"


def test_deny_beats_a_wildcard(sandbox, http):
    box = sandbox(net(f"*.test:{http.port}", deny=["other.test:*"]))

    assert output(box.run(curl(http.url()))) == "hello"
    assert box.run(curl(http.url("other.test"))).exit_code == 6
    assert {event.rule for event in refusals(box)} == {"network.deny: other.test:*"}


@pytest.mark.parametrize("address", ["127.0.0.1", "127.0.0.0/8", "0.0.0.0/0"])
def test_deny_of_an_address_holds_for_names_that_lead_to_it(sandbox, http, address):
    box = sandbox(net(f"allowed.test:{http.port}", deny=[f"{address}:{http.port}"]))

    assert "network.deny" in output(box.run(curl(http.url())))
    assert not http.connections


def test_ask_for_a_range_holds_requests_to_names_that_lead_there(sandbox, http):
    keys = {"hosts": {"allowed.test": "10.1.2.3", "api.test": "11.1.2.3"}, "ask": ["10.0.0.0/8"]}
    box = sandbox(net(f"*.test:{http.port}", **keys))

    asked = [http.url(), http.url("api.test"), "10.9.9.9:443", "10.9.9.9:22"]

    found = [box.why("connect", it).decision for it in asked]
    assert found == ["held", "allowed", "held", "denied"]


def test_denied_name_is_not_looked_up_and_private_answer_is_refused(sandbox, http, resolver):
    rules = [f"{name}.test:{http.port}" for name in ("allowed", "api")]
    box = sandbox(net(*rules, hosts={"api.test": "127.0.0.1"}))

    assert box.run(curl(http.url("other.test"))).exit_code == 6
    assert "private address" in output(box.run(curl(http.url())))
    assert set(resolver.log) == {"allowed.test"} and not http.connections
    assert output(box.run(curl(http.url("api.test")))) == "hello"


@pytest.mark.parametrize("address", ["127.0.0.1", "::1"])
def test_rule_for_an_address(sandbox, stack, address):
    server = stack.enter_context(mocks.Tcp(b"hello", address))
    place = f"[{address}]:{server.port}" if ":" in address else f"{address}:{server.port}"
    connect = client('show(until(dial(sys.argv[1]), b"hello"))', f"tcp://{place}")

    assert output(sandbox(net(place)).run(connect)) == "hello"
    assert sandbox(net()).run(connect).exit_code != 0


@pytest.mark.parametrize("host", ["other.test", "allowed.test:1", "allowed.test@other.test"])
def test_host_must_agree_on_every_request(sandbox, http, host):
    box = sandbox(net(f"*.test:{http.port}"))
    requests = "".join(f"GET / HTTP/1.1\r\nHost: {name}\r\n\r\n" for name in ("allowed.test", host))

    replies = talk(box, http.url(), requests.encode())

    assert b"hello" in replies and b"HTTP/1.1 403" in replies
    assert len(http.log) == 1 and refusals(box)[0].rule.startswith("Host differs")


@pytest.mark.parametrize(
    "line",
    [
        b"\r\nGET / HTTP/1.1",
        b"get  /  HTTP/1.1",
        b"GET\t/\tHTTP/1.1",
        b"GET\xa0/\xa0HTTP/1.1",
        b"PRI * HTTP/2.0",
    ],
)
def test_sloppy_http_is_not_taken_for_another_protocol(sandbox, http, line):
    box = sandbox(net(f"allowed.test:{http.port}"))

    assert b" 400 " in talk(box, http.url(), line + b"\r\nHost: other.test\r\n\r\n")
    assert not http.log


def test_a_first_line_in_pieces_cannot_hide_the_host(sandbox, stack):
    server = stack.enter_context(mocks.Tcp())
    source = r"""
sock = dial(sys.argv[1])
sock.sendall(b"GET / HT")
until(sock, b"HT")
sock.sendall(b"TP/1.1\r\nHost: other.test\r\n\r\n")
rest(sock)
"""
    box = sandbox(net(f"allowed.test:{server.port}"))

    output(box.run(client(source, f"tcp://allowed.test:{server.port}")))

    assert server.log == [b"GET / HT"] and refusals(box)


@pytest.mark.parametrize(
    "rule", ["allowed.test:{}", "https://allowed.test:{}", "GET https://allowed.test:{}"]
)
def test_server_name_must_agree(sandbox, https, rule):
    box = sandbox(net(rule.format(https.port)))

    fronted = box.run(curl("--connect-to", "::allowed.test:", https.url("other.test")))

    assert fronted.exit_code != 0 and not https.log
    assert "server name differs" in refusals(box)[0].rule
    assert output(box.run(curl(https.url()))) == "hello"


def test_tls_is_terminated_only_where_a_rule_needs_it(sandbox, https):
    box = sandbox(net(f"allowed.test:{https.port}", f"GET {https.url('api.test')}"))

    assert b"CN=Test CA" in box.run(curl("-v", https.url())).stderr
    assert b"CN=Fumehood" in box.run(curl("-v", https.url("api.test"))).stderr


@pytest.mark.parametrize(("name", "keys"), [("api.test", {"ca_file": None}), ("wrong.test", {})])
def test_servers_certificate_is_checked(sandbox, https, name, keys):
    box = sandbox(net(f"GET {https.url(name)}", **keys))

    assert "certificate is not trusted" in output(box.run(curl("-k", https.url(name))))
    assert not https.log


def test_upstream_proxy(sandbox, web, stack, resolver):
    proxy = stack.enter_context(mocks.Proxy("me:dummy p@ss"))
    policy = net(f"*.test:{web.port}", hosts={})
    resolver.known = {"api.test"}

    def through(password, name="allowed.test", **more):
        url = f"http://me:{password}@127.0.0.1:{proxy.port}"
        box = sandbox(policy, {"https_proxy": url, **more})
        return box.run(curl(web.url(name))).stdout, repr(box.events())

    assert through("dummy%20p%40ss")[0] == b"hello"
    assert proxy.targets == [f"allowed.test:{web.port}"]
    assert "private address" in through("dummy%20p%40ss", "api.test")[1]
    assert "not found" in through("dummy%20p%40ss", no_proxy=".test")[1]
    assert len(proxy.log) == 1
    refused = str(through("dummy-wrong"))
    assert "407" in refused and "dummy-wrong" not in refused and len(web.log) == 1


@pytest.mark.parametrize("name", ["Some-Host.test", "a_b.test"])
def test_a_sandbox_without_rules_names_the_host_too(hood, workspace, http, name):
    with hood.sandbox() as box:
        refused = box.run(curl(http.url(name)))
        [denial] = refused.denials
        assert (refused.exit_code, denial.advice) == (6, f"allow it with --net {name.lower()}")

        rule = f"{denial.target}:{http.port}"
        box.set_network(allow=[rule], hosts={"*.test": "127.0.0.1"})
        assert output(box.run(curl(http.url(name)))) == "hello"


def test_an_odd_query_puts_nothing_into_the_advice(box):
    source = r"""
sock = socket.socket(type=socket.SOCK_DGRAM)
for name in (b"\1*\0", b"\4$(a)\0", b"\2-a\0", b"\0", b"\xc0\x0c", b"\7cut", b"\1a\4test\0"):
    sock.sendto(b"id\1\0\0\1" + bytes(6) + name, ("127.0.0.53", 53))
    print(sock.recv(512)[3] & 15, end="")
"""
    result = box.run(client(source))

    assert output(result) == "5" * 7
    assert {it.target for it in result.denials} == {"127.0.0.53:53", "a.test"}
