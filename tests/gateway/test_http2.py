"""HTTP/2 and gRPC in TLS that the gateway opens. Each stream is checked as a request is."""

import json
import random
import sys
import threading

import grpc
import pytest

from fumehood.gateway.budget import MAX_STREAMS
from fumehood.policy.placeholders import placeholder
from support import http2, mocks
from support.common import eventually, output, sh
from support.network import SECRET, client, curl, net, refusals, waiting, with_secret

pytestmark = pytest.mark.once

MARK = placeholder("TOKEN")
LARGE = random.Random(1).randbytes(1_500_000)
PRELUDE = """
import json, os, socket, ssl, sys
from h2 import config, connection, events

class Client:
    def __init__(self):
        self.authority = sys.argv[1].split("/")[2]
        host, port = self.authority.split(":")
        context = ssl.create_default_context()
        context.set_alpn_protocols(["h2"])
        sock = socket.create_connection((host, port), 20)
        self.sock = context.wrap_socket(sock, server_hostname=host)
        self.h2 = connection.H2Connection(config.H2Configuration(
            header_encoding="utf-8", validate_outbound_headers=False,
            normalize_outbound_headers=False))
        self.h2.initiate_connection()
        self.h2.increment_flow_control_window(1 << 30)
        self.results, self.ended = {}, set()

    def start(self, method, path, headers={}, end=True):
        fields = {":method": method, ":scheme": "https", ":authority": self.authority}
        stream = self.h2.get_next_available_stream_id()
        self.h2.send_headers(stream, (fields | {":path": path} | headers).items(), end)
        return stream

    def step(self):
        self.sock.sendall(self.h2.data_to_send())
        for event in self.h2.receive_data(self.sock.recv(65536) or sys.exit("closed")):
            if isinstance(event, events.ResponseReceived):
                self.results[event.stream_id] = int(event.headers[0][1])
            elif isinstance(event, events.StreamReset) and event.stream_id not in self.ended:
                self.results[event.stream_id] = event.error_code.name
            if isinstance(event, (events.StreamEnded, events.StreamReset)):
                self.ended.add(event.stream_id)

    def wait(self, *streams):
        while not self.ended.issuperset(streams):
            self.step()
        print(json.dumps([self.results[it] for it in streams]), flush=True)

c = Client()
"""
CHANNEL = """
import grpc, os, queue, sys
channel = grpc.secure_channel(sys.argv[1], grpc.ssl_channel_credentials())
def call(name, messages, **options):
    login = [("authorization", os.environ["TOKEN"])]
    return channel.stream_stream("/m.M/" + name)(messages, 20, login, **options)
"""
PACKAGES = {"files": {"read": [sys.prefix]}}


def streams(source, url):
    return [sys.executable, "-I", "-c", PRELUDE + source, url]


def results(result):
    return [it for line in output(result).splitlines() for it in json.loads(line)]


@pytest.fixture
def web2(stack, authority):
    return stack.enter_context(http2.Web2(authority))


@pytest.fixture(params=["https", "web2"])
def server(request):
    return request.getfixturevalue(request.param)


def test_each_stream_is_checked(sandbox, server):
    url = server.url()
    box = sandbox(PACKAGES | net(f"GET {url}/open/*", deny=[f"{url}/open/shut"]))
    cases = [
        (200, "GET", "/open/a/../b", {}),
        (403, "POST", "/open/a", {}),
        (403, "GET", "/open/../a", {}),
        (403, "GET", "/open/shut", {}),
        (403, "GET", "/open/a", {":authority": f"other.test:{server.port}"}),
        (403, "GET", "https://other.test/open/a", {}),
        (403, "GET", "/open/a", {"x-http-method-override": "DELETE"}),
        (400, "GET", "/open/a", {"x-original-url": "/a"}),
        (400, "GET", "/open/a HTTP/1.1", {}),
        (400, "GET /a", "/open/a", {}),
        (200, "GET", "/open/c", {}),
    ]
    source = f"c.wait(*[c.start(*it[1:]) for it in {cases}])"

    assert results(box.run(streams(source, url))) == [it[0] for it in cases]
    assert sorted(server.targets) == ["/open/b", "/open/c"]
    assert sum(it.count for it in refusals(box)) == len(cases) - 2
    allowed = [it for it in box.events() if (it.action, it.decision) == ("request", "allowed")]
    assert sorted(it.target for it in allowed) == [f"GET {url}/open/{it}" for it in "bc"]


@pytest.mark.parametrize(
    "headers", [{"a": "b\r\nc: d"}, {"transfer-encoding": "chunked"}, {"host": "other.test"}]
)
def test_a_malformed_head_ends_the_connection(sandbox, https, headers):
    box = sandbox(PACKAGES | net(f"GET {https.url()}"))
    source = f"c.wait(c.start('GET', '/a')); c.wait(c.start('GET', '/b', {headers}))"

    result = box.run(streams(source, https.url()))

    assert (result.stdout, result.stderr, https.targets) == (b"[200]\n", b"closed\n", ["/a"])
    assert [it.rule for it in refusals(box)] == ["malformed HTTP: not valid HTTP/2"]


def test_a_body_and_its_trailers_are_checked(sandbox, web2):
    source = """
for length, trailer in ("3", "checksum"), ("3", "x-http-method"), ("2", "a"), ("4", "a"):
    stream = c.start("POST", f"/{length}/{trailer}", {"content-length": length}, end=False)
    c.h2.send_data(stream, b"abc")
    c.h2.send_headers(stream, [(trailer, "PUT")], end_stream=True)
    c.wait(stream)
"""
    box = sandbox(PACKAGES | net(f"POST {web2.url()}"))

    assert results(box.run(streams(source, web2.url()))) == [200, 400, 400, 400]
    assert web2.targets == ["/3/checksum"] and web2.connections == 1


def test_a_held_stream_does_not_hold_the_others(sandbox, server, hood):
    box = sandbox(PACKAGES | net(f"GET {server.url()}", ask=[f"POST {server.url()}"]))
    source = """
held = c.start("POST", "/held", end=False)
c.h2.send_data(held, b"rows", end_stream=True)
c.wait(c.start("GET", "/free"))
c.wait(held)
"""
    process = box.start(streams(source, server.url()))
    held = waiting(hood, box)

    assert eventually(lambda: server.targets) == ["/free"] and held.details.endswith(b"rows")
    held.approve()
    assert results(process.wait()) == [200, 200] and server.log[1].body == b"rows"


def test_each_stream_takes_a_use_of_a_grant(sandbox, server):
    box = sandbox(PACKAGES | net())
    box.grant(net=[f"GET {server.url()}"], uses=2)

    result = box.run(streams("c.wait(*[c.start('GET', '/') for _ in range(4)])", server.url()))

    assert results(result) == [200, 200, 403, 403] and len(server.log) == 2


def test_a_stream_ends_with_its_grant(sandbox, web2):
    web2.routes["/"] = lambda h2, request: h2.send_headers(request.id, [(":status", "200")])
    box = sandbox(net())
    grant = box.grant(net=[f"GET {web2.url()}"])
    process = box.start(curl(web2.url()))
    eventually(lambda: web2.log)

    grant.revoke()

    # Not curl's own timeout.
    assert process.wait().exit_code not in (0, 28)
    assert [it.reason for it in refusals(box)] == ["grant_ended"]


def test_a_stream_ends_when_its_rule_is_replaced(sandbox, web2):
    web2.routes["/"] = lambda h2, request: h2.send_headers(request.id, [(":status", "200")])
    box = sandbox(net(f"GET {web2.url()}"))
    process = box.start(curl(web2.url()))
    eventually(lambda: web2.log)

    box.set_network(allow=[f"POST {web2.url()}"])

    assert process.wait().exit_code not in (0, 28)
    assert [it.reason for it in refusals(box)] == ["rules_replaced"]


def test_a_reset_reaches_the_other_side(sandbox, web2):
    web2.routes["/refused"] = lambda h2, request: h2.reset_stream(request.id, 7)
    web2.routes["/slow"] = lambda h2, request: h2.send_headers(request.id, [(":status", "200")])
    source = """
slow = c.start("GET", "/slow")
while slow not in c.results:
    c.step()
c.h2.reset_stream(slow)
c.wait(c.start("POST", "/refused"), c.start("GET", "/"))
"""
    box = sandbox(PACKAGES | net(f"GET {web2.url()}", f"POST {web2.url()}"))

    assert results(box.run(streams(source, web2.url()))) == ["REFUSED_STREAM", 200]
    assert eventually(lambda: web2.resets) == [1]


def test_a_server_that_is_going_away_finishes_its_streams(sandbox, web2):
    def last(h2, request):
        # By hand, since h2 would send nothing after its own.
        request.sock.sendall(b"\0\0\x08\x07\0\0\0\0\0" + request.id.to_bytes(4) + bytes(4))
        http2.hello(h2, request)

    web2.routes["/"] = last
    box = sandbox(net(f"GET {web2.url()}"))

    assert output(box.run(curl(web2.url(), web2.url()))) == "hellohello"
    assert web2.connections == 2


def test_a_stream_that_is_not_read_stalls_only_its_own_server(sandbox, https):
    sent, total = [], 1000

    def chunks():
        for _ in range(total):
            sent.append(1)
            yield bytes(1 << 17)

    https.routes["/endless"] = lambda call: call.reply(chunks())
    source = """
endless = c.start("GET", "/endless")
while endless not in c.results:
    c.step()
for _ in range(20):
    c.wait(c.start("GET", "/"))
"""
    box = sandbox(PACKAGES | net(f"GET {https.url()}"))

    assert results(box.run(streams(source, https.url()))) == [200] * 20
    assert 0 < len(sent) < total / 4


def test_a_sandbox_has_a_limit_of_streams(sandbox, web2):
    web2.routes["/slow"] = lambda h2, request: h2.send_headers(request.id, [(":status", "200")])
    source = f"""
clients = [c, Client(), Client(), Client()]
for it in clients:
    started = [it.start("GET", "/slow") for _ in range({MAX_STREAMS // 4})]
    while len(it.results) < len(started):
        it.step()
c.wait(c.start("GET", "/"))
for stream in started:
    c.h2.reset_stream(stream)
c.wait(c.start("GET", "/"))
"""
    box = sandbox(PACKAGES | net(f"GET {web2.url()}"))

    assert results(box.run(streams(source, web2.url()))) == ["REFUSED_STREAM", 200]
    assert [it.reason for it in refusals(box)] == ["network_limit"]


def test_a_frame_that_is_too_large_is_not_buffered(sandbox, https):
    source = r"c.sock.sendall(c.h2.data_to_send() + b'\xff\xff\xff\0\0\0\0\0\1'); c.wait(1)"
    box = sandbox(PACKAGES | net(f"GET {https.url()}"))

    assert box.run(streams(source, https.url())).stderr == b"closed\n"


@pytest.mark.parametrize(("version", "shown"), [("--http1.1", "1.1"), ("--http2", "2")])
def test_a_client_chooses_its_version(sandbox, https, version, shown):
    https.routes["/"] = lambda call: call.reply(call.body)
    box = sandbox(net(f"POST {https.url()}"))
    flags = version, "-w%{http_version}", "--data-binary", "@-"

    assert box.run(curl(*flags, https.url()), stdin=LARGE).stdout == LARGE + shown.encode()


def test_continue_comes_from_a_server_of_http2(sandbox, web2):
    box = sandbox(net(f"POST {web2.url()}"))
    flags = "-HExpect: 100-continue", "--expect100-timeout", "60", "--data-binary", "@-"

    def post(path):
        command = curl(*flags, "-w %{http_code} %{size_upload}", web2.url(path=path))
        return output(box.run(command, stdin=LARGE))

    assert (post("/"), post("/full")) == (f"hello 200 {len(LARGE)}", " 413 0")
    assert [it.body for it in web2.log] == [LARGE] and not refusals(box)


def test_continue_comes_from_a_server_of_http1(sandbox, web, monkeypatch):
    monkeypatch.setattr(mocks.Call, "handle_expect_100", lambda call: call.reply(b"full", 413))
    box = sandbox(net(f"POST {web.url()}"))
    source = r"""
url = sys.argv[1]
head = request(url, "/", "Expect: 100-continue", "Content-Length: 9").replace(b"GET", b"POST")
(sock := dial(url)).sendall(head)
show(until(sock, b"full"))
"""

    assert output(box.run(client(source, web.url()))).startswith("HTTP/1.1 413 ")


def test_a_secret_is_put_in_and_scrubbed(sandbox, web2):
    def echo(h2, request):
        said = request.headers["authorization"]
        h2.send_headers(request.id, [(":status", "200"), ("a", said)])
        for letter in said:
            h2.send_data(request.id, letter.encode())
        h2.send_headers(request.id, [("b", said)], end_stream=True)

    web2.routes |= {"/v1/a": echo, "/v2/a": echo}
    box = sandbox(*with_secret(net(f"allowed.test:{web2.port}"), web2.url(path="/v1/*")))
    script = 'curl -sSi -H "Authorization: $TOKEN" "$1/v1/a" "$1/v2/a"'

    shown = output(box.run(sh(script, web2.url())))

    assert [it.headers["authorization"] for it in web2.log] == [SECRET, MARK]
    assert shown.count(MARK) == 6 and SECRET not in shown + repr(box.events())


def test_grpc(sandbox, stack, authority):
    logins, cancelled = [], threading.Event()

    def echo(messages, context):
        context.add_callback(cancelled.set)
        yield from messages

    def leak(messages, context):
        logins.append(login := dict(context.invocation_metadata())["authorization"])
        if next(messages) == b"gzip":
            context.set_compression(grpc.Compression.Gzip)
        yield b"<" * 500 + login.encode() + b">"
        context.set_trailing_metadata([("a", login), ("b-bin", b"<" + login.encode())])
        context.abort(grpc.StatusCode.NOT_FOUND, login)

    port = stack.enter_context(http2.grpc_server(authority, Echo=echo, Leak=leak))
    url = f"https://api.test:{port}"
    box = sandbox(*with_secret(PACKAGES | net(f"POST {url}/m.M/*", deny=[f"{url}/m.M/Shut"]), url))
    source = """
outbox = queue.Queue()
replies = call("Echo", iter(outbox.get, None))
# Each reply must come whole before the next message is sent.
for message in b"one", b"", os.urandom(3_000_000), b"two":
    outbox.put(message)
    assert next(replies) == message
for name, message in ("Leak", b"plain"), ("Leak", b"gzip"), ("Missing", b""), ("Shut", b""):
    try:
        for reply in call(name, iter([message])):
            print(reply.lstrip(b"<").decode())
    except grpc.RpcError as error:
        print(error.code().name, error.details(), *(it for _, it in error.trailing_metadata()))
replies.cancel()
outbox.put(None)
"""

    shown = output(box.run([sys.executable, "-I", "-c", CHANNEL + source, f"api.test:{port}"]))

    fitted = MARK[: len(SECRET)]
    assert shown.splitlines() == [
        *[f"{fitted}>", f"NOT_FOUND {MARK} {MARK} b'<{fitted}'"] * 2,
        "UNIMPLEMENTED Method not found!",
        f"PERMISSION_DENIED fumehood: network.deny: {url}/m.M/Shut",
    ]
    assert logins == [SECRET] * 2 and cancelled.wait(20)
