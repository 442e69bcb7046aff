"""Reading compose files: variables, merging, and what is refused."""

import socket

import pytest

from fumehood import Policy, PolicyError
from fumehood.compose import ComposeError, load
from fumehood.compose.model import Bind, Volume
from fumehood.compose.policies import service_policy

pytestmark = pytest.mark.once


def one(*lines):
    return "services:\n  web:\n    image: debian\n" + "".join(f"    {it}\n" for it in lines)


def web(*sources, **options):
    return load(*sources, **options).services["web"]


def refused(*sources, **options):
    with pytest.raises(ComposeError) as caught:
        load(*sources, **options)
    return caught.value


def policy_of(name, **options):
    model = load(**options)
    return service_policy(model, model.services[name], "debian", []).to_dict()


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("$A-${A}x $$A $ $1", "a-ax $A $ $1"),
        ("${EMPTY:-d}|${EMPTY-d}|${UNSET-d}|${A:-d}", "d||d|a"),
        ("${EMPTY:+y}|${EMPTY+y}|${UNSET+y}|${A:+y}", "|y||y"),
        ("${UNSET:-${EMPTY:-${A}}}!${A:?x}${EMPTY?x}", "a!a"),
        ("${UNSET:-{x}} ${DOLLAR}", "{x} ${A}"),
    ],
)
def test_interpolation(task, text, value):
    task(one(f"environment: {{V: '{text}'}}"))
    assert web(variables={"A": "a", "EMPTY": "", "DOLLAR": "${A}"}).environment == {"V": value}


@pytest.mark.parametrize("text", ["${", "${A", "${A:-x", "${A/b/c}", "${UNSET:?why}", "${1}"])
def test_a_bad_reference_names_its_key(task, text):
    task(one(f"user: '{text}'"))
    assert refused().keys == ("services.web.user",)


def test_the_callers_variables_are_withheld_unless_handed_over(task, monkeypatch):
    monkeypatch.setenv("TOKEN", "dummy")
    passing = Policy(env={"pass": ["TOKEN"]})

    task(one("environment: [A=$TOKEN]"))
    assert "--env TOKEN" in str(refused())
    assert web(policy=passing).environment == {"A": "dummy"}

    task(one("environment: [TOKEN, 'B=${TOKEN:-none}']", "env_file: vars"), vars="C=${TOKEN-}\n")
    with pytest.warns(RuntimeWarning, match="--env TOKEN"):
        assert web().environment == {"B": "none", "C": ""}
    assert set(web(policy=passing).environment.values()) == {"dummy"}

    task(one())
    assert "env" not in policy_of("web", policy=passing)


def test_env_files(task):
    text = "\ufeff# note\r\nexport A=1 # c\r\nB='$A #'\r\n\r\nC=\"$A\\n\\$A\" # c\r\n"
    text += "D=a#b\r\nE=\r\nF=x"
    task(one("env_file: vars", "environment: {F: $DOT}"), vars=text, **{".env": "DOT=dot"})
    expected = {"A": "1", "B": "$A #", "C": "1\n$A", "D": "a#b", "E": "", "F": "dot"}
    assert web().environment == expected

    task(vars='A=1\nB="open\n')
    assert "vars:2" in str(refused())


def test_scalars_are_read_as_compose_does(task):
    task(one("restart: no", "ports: [22:22, 80]", "environment: {A: yes, B: 010, C: True}"))
    assert web()._settings.ports == [(22, 22), (80, 0)]
    assert web().environment == {"A": "yes", "B": "010", "C": "true"}


def test_later_files_are_merged_over_earlier_ones(task):
    root = task(
        one("command: a b", "environment: [A=1, B=1]", "ports: [1]", "privileged: true")
        + "    volumes: ['./x:/x:ro', ./y:/y]\n    tmpfs: /a\n",
        **{
            "compose.override.yaml": one("command: [c]", "environment: {B: 2}", "ports: [2]")
            + "    privileged: !reset\n    volumes: [./z:/x]\n    tmpfs: !override [/b]\n"
        },
    )
    service = web(root, {"services": {"web": {"environment": {"C": "$HOME"}, "cpus": 2}}})

    assert service.environment == {"A": "1", "B": "2", "C": "$HOME"}
    settings = service._settings
    assert (settings.command, settings.ports) == (["c"], [(1, 0), (2, 0)])
    assert settings.binds == [
        Bind(f"{root}/z", "/x", True, True),
        Bind(f"{root}/y", "/y", True, True),
    ]
    assert settings.volumes == [Volume(None, "/b", True, False, "1777")]
    assert settings.limits == {"cpu": 2}


def test_extends_and_include_keep_their_own_folders(task):
    root = task(
        "include: [db/compose.yaml]\nx-base: &base {user: me}\nservices:\n"
        "  web: {<<: *base, extends: {file: lib/base.yaml, service: base}, depends_on: [db]}\n"
        "  debug: {image: debian, privileged: true, profiles: [debug]}\n",
        **{
            "lib/base.yaml": "services: {base: {build: {target: t}, user: other}}",
            "db/compose.yaml": "services: {db: {build: ., user: $WHO}}",
            "db/.env": "WHO=postgres",
        },
    )
    found = [(it.name, it._settings.build.context, it.user) for it in load().services.values()]

    assert found == [("db", f"{root}/db", "postgres"), ("web", f"{root}/lib", "me")]
    assert refused(profiles=["debug"]).keys == ("services.debug.privileged",)


def test_a_dockerfile_or_an_image_is_one_service(task):
    root = task(Dockerfile="FROM debian")
    for source in (root, root / "Dockerfile"):
        assert load(source).services["default"]._settings.build.context == str(root)
    assert load(image="./root.tar").services["default"].image == "./root.tar"


@pytest.mark.parametrize("by_link", [False, True])
@pytest.mark.parametrize(
    ("text", "grant"),
    [
        (one("volumes: ['OUT:/x']"), "write"),
        (one("volumes: [{type: bind, source: OUT, target: /x, read_only: true}]"), "read"),
        (one("env_file: OUT/vars"), "read"),
        (one("build: OUT"), "read"),
        (one("build: {dockerfile: OUT/vars}"), "read"),
        (one("extends: {file: OUT/other.yaml, service: other}"), "read"),
        (one("secrets: [s]") + "secrets: {s: {file: OUT/vars}}", "read"),
        (one() + "include: [OUT/other.yaml]", "read"),
        (one() + "include: [{path: inner.yaml, env_file: OUT/vars}]", "read"),
        (one() + "include: [{path: inner.yaml, project_directory: OUT}]", "read"),
    ],
)
def test_no_path_leads_outside_without_a_grant(task, canary, text, grant, by_link):
    other = "services: {other: {image: debian}}"
    for name, content in {"vars": "A=1", ".env": "A=1", "other.yaml": other}.items():
        (canary.folder / name).write_text(content)
    root = task(text.replace("OUT", "./link" if by_link else "../outside"), **{"inner.yaml": other})
    (root / "link").symlink_to(canary.folder)

    assert f"outside the task's folder; allow it with --{grant}" in str(refused())
    if grant == "write":
        refused(policy=Policy(files={"read": [canary.folder]}))
    assert web(policy=Policy(files={grant: [canary.folder]})) and web(root=root.parent)


@pytest.mark.parametrize("name", ["compose.yaml", ".env"])
def test_the_tasks_own_files_are_no_links_to_outside(task, canary, name):
    root = task(one())
    (root / name).unlink(missing_ok=True)
    (root / name).symlink_to(canary.path)
    assert "outside the task's folder" in str(refused())


def test_the_home_folder_is_no_tasks_folder(task, monkeypatch):
    root = task(one("volumes: [./.ssh:/keys]"))
    assert web()
    monkeypatch.setenv("HOME", str(root))
    assert "holds your home" in str(refused())


@pytest.mark.parametrize("line", ["env_file: keys/a.pem", "volumes: [./keys/a.pem:/a]", "build: ."])
def test_what_the_policy_denies_is_not_handed_over(task, line):
    task(one(line), **{"keys/a.pem": "A=1"})
    assert web(policy=Policy(files={"deny": ["**/*.key"]}))
    assert "files.deny" in str(refused(policy=Policy(files={"deny": ["**/*.{pem,key}"]})))


@pytest.mark.parametrize(
    "line",
    [
        "privileged: true",
        "network_mode: host",
        "network_mode: service:db",
        "pid: host",
        "ipc: host",
        "userns_mode: host",
        "cap_add: [SYS_ADMIN]",
        "cap_drop: [ALL]",
        "security_opt: [seccomp=unconfined]",
        "devices: [/dev/null]",
        "gpus: all",
        "volumes: [/var/run/docker.sock:/var/run/docker.sock]",
        "volumes: [undeclared:/data]",
        "extra_hosts: ['host:host-gateway']",
        "build: https://git.example/repo.git",
        "build: {ssh: [default]}",
        "build: {network: host}",
        "networks: {default: {ipv4_address: 10.0.0.2}}",
        "deploy: {replicas: 2}",
        "ports: [53/udp]",
        "ports: ['192.0.2.1:80:80']",
        "read_only: true",
        "sysctls: {a: 1}",
        "depends_on: [missing]",
        "depends_on: [web]",
        "extends: web",
        "platform: windows/amd64",
        "mem_limit: lots",
        "healthcheck: {test: [curl]}",
        "enviroment: {A: 1}",
    ],
)
def test_a_key_is_refused_by_name(task, line):
    task(one(line))
    assert refused().keys == (f"services.web.{line.partition(':')[0]}",)


def test_every_refused_key_is_named_at_once(task):
    task(
        "services: {web: {image: /, pid: host}}\nmodels: {}\nnetworks: {n: {external: true}}\n"
        "volumes: {v: {driver_opts: {type: none, o: bind, device: /}}}"
    )
    expected = {"services.web.image", "services.web.pid", "models", "networks.n", "volumes.v"}
    assert set(refused().keys) == expected


def test_the_policy_can_grant_a_socket_a_device_a_gpu_and_the_host(task, folder, monkeypatch):
    monkeypatch.chdir(folder)
    with socket.socket(socket.AF_UNIX) as server:
        server.bind("s")
    path = str(folder / "s")
    lines = "devices: [/dev/null]", "gpus: all", "extra_hosts: ['host.test:host-gateway']"
    root = task(one(f"volumes: ['{path}:{path}']", *lines))
    files, network = {"sockets": [path], "devices": ["/dev/null"]}, {"hosts": {"*.test": "::1"}}

    assert len(refused(root, policy=Policy(files={"write": [folder]})).keys) == 4
    keys = policy_of("web", directory=root, policy=Policy(files=files, gpu="1", network=network))
    assert (keys["files"], keys["gpu"]) == (files, "1")


def test_who_reaches_the_outside(task):
    task(
        "networks: {in: {internal: true}, out: {}}\nservices:\n  plain: {image: a}\n"
        "  inner: {image: a, networks: [in]}\n  both: {image: a, networks: [in, out]}\n"
        "  none: {image: a, network_mode: none}\n"
    )

    def allowed(**options):
        policies = (policy_of(it, **options) for it in ("plain", "inner", "both", "none"))
        return [it.get("network", {}).get("allow") for it in policies]

    assert allowed() == [["@internet"], None, ["@internet"], None]
    assert allowed(policy=Policy(network={"allow": ["a.test"]})) == [["a.test"], None] * 2
    assert allowed(network="none") == [None] * 4


def test_a_file_can_lower_the_callers_limits_and_not_raise_them(task):
    task(one("mem_limit: 2g", "pids_limit: 99999", "deploy: {resources: {limits: {cpus: '.5'}}}"))
    limits = policy_of("web", policy=Policy(limits={"memory": "1G", "cpu": 2}))["limits"]
    assert limits == {"memory": 1 << 30, "cpu": 0.5, "processes": 4096}
    with pytest.raises(PolicyError, match="image"):
        load(policy=Policy(image="debian"))


BOMB = "x-0: &x0 [a, a]\n" + "".join(f"x-{n + 1}: &x{n + 1} [*x{n}, *x{n}]\n" for n in range(25))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        pytest.param(BOMB, "more than 100000 values", id="anchors"),
        ("x-a: &a [*a]", "32 levels"),
        pytest.param("x-a: " + "[" * 700, "too deeply", id="nesting"),
        pytest.param("#" * (1 << 20) + "\n", "larger than 1 MiB", id="size"),
        ("services:\n  a: {}\n  a: {}", "compose.yaml:3"),
        ("services: !!python/object:os.system {}", "is not supported"),
        ("include: [compose.yaml]", "circle"),
        ("- a", "expected a mapping"),
        ("", "there are none"),
    ],
)
def test_a_malformed_file_gets_a_clear_error(task, text, cause):
    task(text)
    assert cause in str(refused())


def test_an_empty_limit_is_none_as_in_harbors_converted_tasks(task):
    limits = "{cpus: '${CPUS:-}', memory: '${MEMORY:-}', pids: 5}"
    task(f"services: {{main: {{image: a, deploy: {{resources: {{limits: {limits}}}}}}}}}")

    assert load().services["main"].limits == {"processes": 5}
