"""A request gets all that it asks for, within the ceiling, or nothing."""

import itertools
import json
import random
from contextlib import suppress
from dataclasses import replace

import pytest

import fumehood
from fumehood import Policy
from fumehood.authority.ceilings import Ceiling, prepare
from fumehood.policy import hosts
from fumehood.policy.network_access import Destination, NetworkConfig, NetworkRules, Rejection
from fumehood.policy.schema import WIRE
from fumehood.policy.validate import nest
from fumehood.policy.wire import from_wire, parse
from support.common import output

pytestmark = pytest.mark.once

PEM = "-----BEGIN CERTIFICATE-----\nAA==\n-----END CERTIFICATE-----\n"
# What gives a right, and so must be named.
GIVING = {
    "workspace": "/w",
    "image": "oci:/image",
    "home": "shared",
    "volumes": [{"source": "data", "target": "/t"}],
    "nesting": True,
    "gpu": "0",
    "files.mounts": [{"source": "/r", "target": "/t"}],
    "files.read": ["/r"],
    "files.write": ["/r"],
    "files.sockets": ["/s"],
    "files.devices": ["/dev/d"],
    "files.deny": ["!/r/x"],
    "files.protect": ["!/r/x"],
    "env.set": {"A": "1"},
    "network.allow": ["a.test"],
    "network.ask": ["a.test"],
    "network.hosts": {"a.test": "127.0.0.1"},
    "network.ca": PEM,
    "network.resolver": "127.0.0.1:53",
    "secrets": {"KEY": {}},
    "limits.processes": 5000,
    "limits.output": 1 << 30,
    "limits.disk": 1 << 40,
    "audit.level": "off",
}
# What takes one away, and so must be repeated.
TAKING = {
    "image": "oci:/image",
    "exec.allow": ["sh"],
    "files.deny": ["/r/x"],
    "files.protect": ["/r/x"],
    "limits.timeout": 5,
    "limits.memory": 1 << 30,
    "limits.processes": 64,
    "limits.cpu": 1,
    "limits.disk": 1 << 30,
    "limits.output": 1024,
    "audit.level": "trace",
}


def admit(most, asked):
    return Ceiling(prepare(json.dumps(nest(most)))).admit(json.dumps(nest(asked)))


@pytest.mark.parametrize("key", GIVING)
def test_a_key_that_is_not_named_is_denied(key):
    asked = {key: GIVING[key]}

    with pytest.raises(fumehood.NotAuthorized, match=key):
        admit({}, asked)
    assert parse(admit(asked, asked))[key] == parse(json.dumps(nest(asked)))[key]


@pytest.mark.parametrize("key", TAKING)
def test_an_omission_is_refused_and_not_filled_in(key):
    most = {key: TAKING[key]}

    with pytest.raises(fumehood.NotAuthorized, match=key):
        admit(most, {})
    assert key in parse(admit(most, most))


def test_every_key_is_accounted_for():
    # The first can only take away, or are tested below; the client resolves the others.
    rest = {"hostname", "version", "network.deny", "network.ask_timeout", "mode"}
    rest |= {"extends", "env.pass", "network.ca_file", "files.grantable"}
    assert {key for key in WIRE if not key.startswith("caller.")} == {*GIVING, *TAKING, *rest}


@pytest.mark.parametrize(
    ("key", "value"),
    [("home", "/h"), ("toolchains", ["/t"]), ("git_config", ["/g"]), ("env", {"A": "1"})],
)
def test_a_holder_cannot_describe_the_host(key, value):
    with pytest.raises(fumehood.NotAuthorized, match=key):
        admit({f"caller.{key}": value}, {f"caller.{key}": value})


def test_modes():
    modes = ["read-only", "overlay", "direct"]
    for (high, most), (low, asked) in itertools.product(enumerate(modes), repeat=2):
        keys = [{"workspace": "/w", "mode": mode} for mode in (most, asked)]
        assert bool(tried(*keys)) == (low <= high)
    assert not tried({"workspace": "/w", "mode": "overlay"}, {"workspace": "/w"})


def test_gpus_and_nesting():
    assert tried({"gpu": True}, {"gpu": "1"}) and tried({"gpu": "0,1"}, {"gpu": "1"})
    assert not tried({"gpu": "0,1"}, {"gpu": True}) and not tried({"gpu": "0"}, {"gpu": "0,1"})
    assert tried({}, {"gpu": False, "nesting": False})


def test_mounts():
    def mount(source="/r", target="/t", write=False):
        return {"files.mounts": [{"source": source, "target": target, "write": write}]}

    assert tried(mount(write=True), mount()) and tried(mount(write=True), mount(write=True))
    for above in (mount(write=True), mount(source="/r/part"), mount(target="/u")):
        assert not tried(mount(), above)
    # Without the workspace, its guard would be missing.
    whole = {"workspace": "/r"} | mount()
    assert tried(whole, whole) and not tried(whole, mount())


def tried(most, asked):
    try:
        return admit(most, asked)
    except (fumehood.NotAuthorized, fumehood.PolicyError):
        return None


PLACES = ["a.test", "b.a.test", "*.a.test", "*.test", "*", "a.test:81", "10.0.0.5"]
RULES = [*PLACES, "https://a.test", "GET https://a.test/x/*", "POST https://*.test/x/y"]
RULES += ["POST http://10.0.0.5/x/*", "HEAD https://a.test:443", "http://a.test", "*.test:81"]
RULES += ["10.0.0.0/8", "10.0.0.4/31:81", "@internet", "@internet:81"]
PINS = [("a.test", "10.0.0.5"), ("*.test", "10.0.0.6"), ("b.a.test", "10.0.0.5")]
PROBES = list(
    itertools.product(
        ["a.test", "b.a.test", "c.test", "10.0.0.5"],
        [("http", 80), ("https", 443), ("http", 81)],
        ["GET", "HEAD", "POST"],
        ["/", "/x/y"],
    )
)


def outcomes(wire):
    """For each probe, what the gateway would do: 0 deny, 1 hold or 2 send; and the pin."""
    policy = from_wire(wire)
    network = policy.network
    rights = NetworkRules(NetworkConfig(network, (), policy.caller.proxy, 1, False))
    for host, (scheme, port), method, path in PROBES:
        pin = next((it for name, it in network.hosts if hosts.includes(name, host)), None)
        try:
            route = Destination(rights, host, port)
            route.check_connection()
            route.check_addresses(network.pinned(host))
            level = 2 if route.check_request(scheme, method, path).rule_set else 1
        except Rejection:
            level = 0
        yield level, pin


def test_an_admitted_request_never_reaches_more_than_the_ceiling():
    chance, admitted = random.Random(11), 0

    def some(items, most):
        return chance.sample(items, chance.randint(0, min(most, len(items))))

    for _ in range(1500):
        most = {f"network.{kind}": some(RULES, 2) for kind in ("allow", "ask", "deny")}
        most["network.hosts"] = dict(some(PINS, 2))
        asked = {key: it if chance.random() < 0.6 else type(it)() for key, it in most.items()}
        asked[chance.choice(["network.allow", "network.ask"])] = some(RULES, 1)
        if not (wire := tried(most, asked)):
            continue
        admitted += 1
        assert parse(wire) == parse(json.dumps(nest(asked))) | {"mode": "empty"}
        top = outcomes(json.dumps(nest(most | {"mode": "empty"})))
        for probe, (level, pin), (highest, its_pin) in zip(
            PROBES, outcomes(wire), top, strict=True
        ):
            assert not level or (level <= highest and pin == its_pin), (most, asked, probe)
    assert admitted > 200


@pytest.mark.parametrize("kind", ["ask", "deny"])
@pytest.mark.parametrize("rule", ["a.test", "POST https://a.test/x", "POST http://10.0.0.5:81"])
def test_another_port_or_address_does_not_bypass_a_ceilings_rule(kind, rule):
    asked = {"network.allow": ["a.test:81"]}
    most = asked | {f"network.{kind}": [rule]}

    assert tried(most, most)
    assert not tried(most, asked)
    assert not tried(most, asked | {f"network.{kind}": ["POST https://a.test:443/x"]})


@pytest.mark.parametrize(
    ("most", "within", "above"),
    [
        ("10.0.0.0/8:22", "10.1.0.0/16:22", "10.0.0.0/7:22"),
        ("10.0.0.0/8:22", "10.1.2.3:22", "10.1.2.3:23"),
        ("*", "b.test", "@internet:443"),
        ("*", "*.test", "11.0.0.0/8"),
        ("@internet:443", "b.test:443", "@internet"),
        ("@internet", "@internet:22", "11.0.0.1:22"),
        ("@internet", "b.test:22", "a.test:22"),
        ("@internet", "*.example", "*.test"),
    ],
)
def test_ranges_and_the_internet_in_a_ceiling(most, within, above):
    def policy(rule):
        return {"network.allow": [rule], "network.hosts": {"a.test": "10.0.0.5"}}

    assert tried(policy(most), policy(within))
    assert not tried(policy(most), policy(above))


@pytest.mark.parametrize("kind", ["ask", "deny"])
@pytest.mark.parametrize(
    ("allowed", "rule"),
    [("a.test", "11.0.0.0/8"), ("@internet", "a.test:22"), ("11.0.0.0/8", "@internet")],
)
def test_a_restriction_must_be_repeated_beside_a_range_or_the_internet(kind, allowed, rule):
    asked = {"network.allow": [allowed]}
    most = asked | {f"network.{kind}": [rule]}

    assert tried(most, most) and not tried(most, asked)


def test_a_symlink_does_not_lead_above_the_ceiling(holder, folder, canary):
    (data := folder / "data").mkdir()
    (data / "part").write_text("text")
    (data / "kept").write_bytes(canary.content)
    for name, target in (("out", canary.folder), ("alias", data / "kept")):
        (data / name).symlink_to(target)
    deny = [str(data / "kept")]
    own = holder(Policy(files={"read": [data], "deny": deny}))

    def read(path):
        return own.run(["cat", path], Policy(files={"read": [path], "deny": deny}))

    assert output(read(data / "part")) == "text"
    for path in (data / "out/canary", data / "out", data / "../outside/canary", folder):
        with pytest.raises(fumehood.NotAuthorized):
            read(path)
    for path in (data / "kept", data / "alias"):
        with suppress(fumehood.PolicyError):
            assert canary.content not in read(path).stdout


@pytest.mark.parametrize("kind", ["read", "write"])
def test_granting_the_workspace_as_a_path_does_not_bypass_its_guard(
    holder, workspace, canary, kind
):
    (part := workspace / "part").mkdir()
    (part / ".env").write_bytes(canary.content)
    whole = Policy(workspace=workspace, files={kind: [part]})
    own = holder(whole)

    assert canary.content not in own.run(["cat", part / ".env"], whole).stdout
    with pytest.raises(fumehood.NotAuthorized, match=kind):
        own.run(["cat", part / ".env"], Policy(files={kind: [part]}))


def test_a_ceiling_holds_no_secrets_value(hood, monkeypatch):
    monkeypatch.setenv("REAL", "dummy")
    table = {"KEY": {"from_env": "REAL", "send_to": ["https://a.test"]}}
    with pytest.raises(fumehood.PolicyError, match="secret add"):
        hood.create_token(Policy(secrets=table), 60)


def test_a_presets_settings_give_no_right():
    asked = {"caller.gateway": True, "caller.npmrc": "a=/etc/b", "caller.cargo_config": "[net]"}
    wire = admit({}, asked)
    policy = from_wire(wire)

    assert not any(level for level, _ in outcomes(wire))
    assert dict(policy.caller.tool_files) == {
        "/.fumehood/npmrc": "a=/etc/b",
        "/.cargo/config.toml": "[net]",
    }
    assert replace(policy, caller=None) == replace(from_wire(admit({}, {})), caller=None)
