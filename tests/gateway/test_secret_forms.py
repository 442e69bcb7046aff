"""Secrets in URLs and in AWS signatures, and the shapes of placeholders."""

import json
import re
import sys
import uuid
from base64 import b64encode, urlsafe_b64decode
from urllib.parse import quote

import pytest
from botocore.auth import S3SigV4Auth, SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

import fumehood
from fumehood.authority.vault import Vault
from fumehood.gateway.credentials import insert_in_url
from fumehood.policy.placeholders import placeholder
from fumehood.policy.secrets import Secret
from fumehood.policy.wire import parse_part
from support.common import cli, output, sh
from support.network import SECRET, curl, net, waiting, with_secret

pytestmark = pytest.mark.once

MARK, ESCAPED = placeholder("TOKEN"), quote(SECRET, safe="")
AWS = {
    "AWS_ACCESS_KEY_ID": "AKIA" + "DUMMY234" * 2,
    "AWS_SECRET_ACCESS_KEY": "dummy/key+" * 4,
    "AWS_SESSION_TOKEN": "DummySession" * 9 + "==",
}


@pytest.mark.parametrize(
    ("keys", "written", "sent"),
    [
        ({}, "/bot@/a?key=@", "/bot@/a?key=@"),
        ({"query": "key"}, "/@?a=@&key=@&key=@", "/@?a=@&key=!&key=@"),
        ({"query": "key"}, "/?key=x@&monkey=@&a=key=@", "/?key=x@&monkey=@&a=key=@"),
        ({"path_prefix": "/bot{}"}, "/bot@/@?a=@", "/bot!/@?a=@"),
        ({"path_prefix": "/bot{}"}, "/bot@", "/bot!"),
        ({"path_prefix": "/bot{}"}, "/files/bot@", "/files/bot@"),
        ({"path_prefix": "/bot{}"}, "/bot@.txt", "/bot@.txt"),
        ({"path_prefix": "/*/{}/"}, "/v1/@/a", "/v1/!/a"),
        ({"path_prefix": "/*/{}/"}, "/v1/a/@/", "/v1/a/@/"),
    ],
)
def test_a_value_goes_only_to_the_named_place(keys, written, sent):
    target = insert_in_url(Secret("TOKEN", SECRET, **keys), written.replace("@", MARK))

    assert target == sent.replace("@", MARK).replace("!", ESCAPED)


def test_a_secret_in_a_url_reaches_only_the_server(sandbox, https, hood, later):
    def echo(call):
        said = [call.path, quote(call.path, safe=""), b64encode(call.path.encode()).decode()]
        call.reply(" ".join(said).encode(), 302, {"Location": call.path.replace("%2F", "%2f")})

    https.routes["/"] = echo
    policy = net(f"*.test:{https.port}", ask=[f"POST {https.url('api.test')}"])
    box = sandbox(*with_secret(policy, https.url("api.test"), query="key", path_prefix="/bot{}"))
    path = f"/bot{MARK}/me?key={MARK}"

    shown = output(box.run(curl("-i", https.url("api.test", path), https.url("other.test", path))))
    posting = later(box.run, curl("-i", "-dx", https.url("api.test", path)))
    (held := waiting(hood, box)).approve()
    shown += output(posting.result())

    real = path.replace(MARK, ESCAPED)
    assert https.targets == [real, path, real] and held.resource == f"POST {path}"
    assert b64encode(real.encode()).decode()[8:40] not in shown
    assert "0123456789abcdef" not in shown + repr(box.events()) + repr(held.details)


@pytest.mark.parametrize(
    "keys",
    [
        {"query": "a&b"},
        {"path_prefix": "/bot"},
        {"path_prefix": "bot{}"},
        {"path_prefix": "/{}/{}"},
        {"path_prefix": "/*{}"},
        {"path_prefix": "/../{}"},
        {"placeholder": "short"},
        {"placeholder": "two words; more"},
        {"placeholder": f"a{SECRET}"},
    ],
)
def test_a_bad_key_is_refused(keys):
    table = {"A": {"value": SECRET, "send_to": ["https://api.test"], **keys}}

    with pytest.raises(fumehood.PolicyError, match=next(iter(keys))) as caught:
        parse_part(json.dumps({"secrets": table}), "secrets")
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize("key", ["query", "path_prefix", "given_placeholder"])
def test_a_registered_secret_gets_no_new_place(monkeypatch, key):
    known = Secret("A", SECRET, **{key: "own"})
    monkeypatch.setattr(Vault, "all", lambda _: (known,))

    assert Vault(None).fill([Secret("A"), Secret("A", **{key: "own"})]) == (known, known)
    with pytest.raises(fumehood.NotAuthorized):
        Vault(None).fill([Secret("A", **{key: "other"})])


@pytest.mark.parametrize(
    ("form", "check"),
    [
        ("sk-ant-api03-" + "?" * 95, r"sk-ant-api03-[\w-]{95}"),
        ("sk-proj-" + "?" * 156, r"sk-proj-[\w-]{156}"),
        ("ghp_" + "?" * 36, r"ghp_[A-Za-z0-9]{36}"),
        (f"github_pat_{'?' * 22}_{'?' * 59}", r"github_pat_[A-Za-z0-9]{22}_[A-Za-z0-9]{59}"),
        ("AKIA" + "?" * 16, r"AKIA[A-Z2-7]{16}"),
        ("?" * 40, r"[0-9a-f]{40}"),
        ("?" * 43 + "=", r"[A-Za-z0-9+/]{43}="),
        (f"{'?' * 9}:{'?' * 35}", r"[1-9]\d{8}:[\w-]{35}"),
        ("?" * 12, r"fumehood-placeholder-\w{24}"),
    ],
)
def test_a_placeholder_has_the_keys_shape_and_none_of_its_content(form, check):
    one, other = (placeholder("A", form.replace("?", it)) for it in "27")

    assert one == other and re.fullmatch(check, one)
    assert one != placeholder("B", form.replace("?", "2"))


def test_placeholders_parse_as_uuids_and_jwts():
    marks = {placeholder("A", str(uuid.uuid4())) for _ in range(20)}
    assert [uuid.UUID(it).version for it in marks] == [4]

    header, claims, _ = placeholder("A", "eyJhbGci.eyJzdWIi.ZHVtbXk").split(".")
    assert json.loads(urlsafe_b64decode(header + "=="))["alg"] == "HS256"
    assert json.loads(urlsafe_b64decode(claims + "=="))["sub"] == placeholder("A")


@pytest.mark.parametrize("keys", [{}, {"placeholder": "ghp_made_up"}])
def test_a_shaped_placeholder_is_replaced_and_restored(sandbox, https, keys):
    https.routes["/"] = lambda call: call.reply(call.headers["Authorization"].encode())
    policy, _ = with_secret(net(f"allowed.test:{https.port}"), https.url(), **keys)
    box = sandbox(policy, {"REAL": (real := "ghp_" + "Dummy6" * 6)})

    shown = output(box.run(sh('curl -sS -H "Authorization: $TOKEN" "$1"', https.url())))

    assert shown == keys.get("placeholder", placeholder("TOKEN", real)) != real
    assert https.log[0].headers["Authorization"] == real


def check_signature(call):
    """Answers 200 if botocore, given the real keys, comes to the same signature."""
    given = dict(re.findall(r"(\w+)=([^, ]+)", call.headers["Authorization"]))
    key_id, _, region, service, _ = given["Credential"].split("/")
    headers = {name: call.headers[name] for name in given["SignedHeaders"].split(";")}
    request = AWSRequest(call.command, call.server.url(path=call.path), headers, call.body)
    request.context["timestamp"] = call.headers["X-Amz-Date"]
    signer = (S3SigV4Auth if service == "s3" else SigV4Auth)(
        Credentials(*AWS.values()), service, region
    )
    text = signer.string_to_sign(request, signer.canonical_request(request))
    expected = signer.signature(text, request), AWS["AWS_ACCESS_KEY_ID"], AWS["AWS_SESSION_TOKEN"]
    is_right = (given["Signature"], key_id, call.headers["X-Amz-Security-Token"]) == expected
    call.reply(call.headers["Authorization"].encode(), 200 if is_right else 403)


def test_a_request_is_signed_again_with_the_real_key(sandbox, https):
    https.routes["/"] = check_signature
    secrets = {name: {"from_env": name, "send_to": [https.url(path="/in/*")]} for name in AWS}
    secrets["AWS_SESSION_TOKEN"]["header"] = "X-Amz-Security-Token"
    keys = {"secrets": secrets, "files": {"read": [sys.prefix]}}
    box = sandbox(net(f"allowed.test:{https.port}") | keys, AWS)
    source = f"""
import os, sys
from botocore import auth, awsrequest, credentials, httpsession
session = httpsession.URLLib3Session(verify=os.environ["AWS_CA_BUNDLE"])
own = [os.environ[name] for name in {list(AWS)}]

def send(service, method, path, body=b"", headers={{}}, keys=own):
    request = awsrequest.AWSRequest(method, sys.argv[1] + path, headers, body)
    signer = auth.S3SigV4Auth if service == "s3" else auth.SigV4Auth
    signer(credentials.Credentials(*keys), service, "eu-west-1").add_auth(request)
    reply = session.send(request.prepare())
    print(reply.status_code, reply.text == request.headers["Authorization"])

send("lambda", "GET", "/in/a%3Ab//c?b=%2F%20&a=&a=1", headers={{"X-A": "b   c"}})
send("sqs", "POST", "/in/", os.urandom(2_000_000), {{"Accept-Encoding": "gzip"}})
send("s3", "PUT", "/in/a%20b//%7Ec", b"data", {{"Expect": "100-continue"}})
send("s3", "GET", "/out")
send("s3", "GET", "/in/", keys=[own[0], "another key", own[2]])
"""

    shown = output(box.run([sys.executable, "-I", "-c", source, https.url()]))

    assert shown.splitlines() == ["200 True"] * 3 + ["403 True"] * 2
    assert len(https.log[1].body) == 2_000_000


def test_a_registered_secret_has_the_same_places(hood, sandbox, https):
    flags = ["--query", "key", "--path-prefix", "/bot{}", "--placeholder", "own-placeholder-0123"]
    added = cli("secret", "add", "IN_URL", "--send-to", https.url(), *flags, input=SECRET.encode())
    assert added.returncode == 0, added
    box = sandbox(net(f"allowed.test:{https.port}"))
    box.grant(secrets=["IN_URL"])
    hood.remove_secret("IN_URL")

    output(box.run(curl(https.url("allowed.test", "/bot{0}/?key={0}".format(flags[-1])))))

    assert https.targets == [f"/bot{ESCAPED}/?key={ESCAPED}"]
