"""What a Dockerfile, a `.dockerignore` and a table of bases mean, without building anything."""

import pytest

from fumehood import BuildError, PolicyError
from fumehood.client.build_inputs import gather
from fumehood.dockerfile import words
from fumehood.dockerfile.context import Context
from fumehood.dockerfile.stage import Stage
from fumehood.dockerfile.syntax import parse
from fumehood.hostenv import build_config

pytestmark = pytest.mark.once


def configured(text):
    stage = Stage("\\")
    for instruction in parse(f"FROM a\n{text}\n", "D").stages[0][1:]:
        stage.configure(instruction)
    return stage


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("$A/${A}b $Ab", "x/xb "),
        ('\'$A\' "$A" \\$A $ "a\\n\\""', '$A x $A $ a\\n"'),
        ("${E:-d} ${E-d} ${N-d} ${A:+p} ${E:+p} ${E+p} ${N:-${A}y}", "d  d p  p xy"),
        ("${P#*.} ${P##*.} ${P%.*} ${P%%.*}", "b.c c a.b a"),
    ],
)
def test_expansion(text, expected):
    assert words.expand(text, {"A": "x", "E": "", "P": "a.b.c"}, "\\") == expected


@pytest.mark.parametrize("text", ["${N:?}", "${A", '"a', "${A/x/y}", "${A:-" * 99, "$L$L"])
def test_a_wrong_or_huge_expansion_is_refused(text):
    with pytest.raises(ValueError):
        words.expand(text, {"A": "x", "L": "x" * words.MAX_WORD}, "\\")


def test_both_forms_of_env_and_the_order_of_expansion():
    stage = configured('ENV A one  two\nENV A=3 \\\n# comment\n\n B="$A" C=a\\ b D=')
    assert stage.env == {"A": "3", "B": "one  two", "C": "a b", "D": ""}


def test_entrypoint_drops_only_an_inherited_cmd():
    own = configured('CMD ["a"]\nENTRYPOINT b')
    child = own.child()
    child.configure(parse('FROM a\nENTRYPOINT ["c"]', "D").stages[0][1])

    assert own.config == {"Cmd": ["a"], "Entrypoint": ["/bin/sh", "-c", "b"]}
    assert "Cmd" not in child.config
    assert configured("ENTRYPOINT [ ]").config == {"Entrypoint": []}


def test_heredocs_anywhere_keep_the_lines_that_follow():
    text = "FROM a\nRUN cat << A >x \\\n <<-'B'\n# é\nA\n\tFROM \\\n\tB\nRUN echo '<<C' $((1<<2))\n"
    _, first, second = parse(text, "D").stages[0]

    assert [(it.body, it.is_quoted) for _, it in first.heredocs] == [
        ("# é\n", False),
        ("FROM \\\n", True),
    ]
    assert (second.line, second.arguments, second.heredocs) == (8, "echo '<<C' $((1<<2))", [])


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("ONBUILD RUN x", "ONBUILD"),
        ("RUN --security=insecure x", "--security"),
        ("RUN --network=host x", "--network=host"),
        ("RUN --mount=type=secret,id=a x", "type=secret"),
        ("RUN --mount=type=cache,target=/a,from=b x", "from"),
        ("COPY --parents a b", "--parents"),
        ("RUN <<EOF", "EOF"),
        ("FETCH x", "FETCH"),
    ],
)
def test_the_rest_is_refused_by_name_and_line(line, name):
    with pytest.raises(BuildError, match=f"^D:3: .*{name}"):
        parse(f"FROM a\n\n{line}\n", "D")


def test_another_frontend_is_refused():
    assert parse("# syntax=docker/dockerfile:1\n# escape=`\nFROM a\nRUN a `\n b", "D").escape == "`"
    with pytest.raises(BuildError, match="syntax=other"):
        parse("# syntax=other\nFROM a", "D")


def test_files_saved_on_windows_mean_the_same(folder):
    def read(start, newline):
        for name, text in (
            ("Dockerfile", "FROM a\nRUN <<E \\\n\tb\nc\nE\n"),
            (".dockerignore", "a\n"),
        ):
            (folder / name).write_bytes((start + text.replace("\n", newline)).encode())
        return gather(folder, None, None, None, "default", None)

    assert read("\ufeff", "\r\n") == read("", "\n")


@pytest.mark.parametrize(
    ("ignore", "left"),
    [
        ("*.md\n# d", "a.py d d/b.md d/e d/e/c.py"),
        ("**/*.md\n/d/e/", "a.py d"),
        ("**.py", "a.md d d/b.md d/e"),
        ("*\n!d/e/*.py", "d d/e d/e/c.py"),
        ("d\n!**/*.txt\n[^b].p?", "a.md"),
        ("d/**\n!a.md\na.*", "d"),
    ],
)
def test_dockerignore(folder, ignore, left):
    (folder / "d/e").mkdir(parents=True)
    for name in ("a.md", "a.py", "d/b.md", "d/e/c.py"):
        (folder / name).touch()
    context = Context(str(folder), ignore)

    assert [it.path[1:] for it in context.walk(context.top)][1:] == left.split()


def test_bases_are_mapped_by_the_first_pattern_that_fits(folder, monkeypatch):
    (folder / "build.toml").write_text(
        '[bases]\n"python:3.*" = "./python.tar"\n"docker.io/*" = "mirror.test/*"\n'
    )
    monkeypatch.setenv("FUMEHOOD_BUILD_CONFIG", str(folder / "build.toml"))
    base = build_config.load({"debian": "local:1"}).base

    assert base("docker.io/library/python:3.13") == f"{folder}/python.tar"
    assert base("debian:latest") == base(f"debian@sha256:{'0' * 64}") == "docker://local:1"
    assert base("debian:12") == "docker://mirror.test/library/debian:12"
    assert base("other.test/a") == "docker://other.test/a"
    assert base("oci:folder") == "docker://mirror.test/library/oci:folder"
    for path in ("/etc", "./x", "oci:/x", "a/../../x"):
        with pytest.raises(PolicyError, match="not the name"):
            base(path)


def test_a_command_in_json_can_hold_what_opens_a_heredoc():
    (_, run), *_ = parse('FROM a\nRUN ["bash", "-c", "cat <<<word"]\n', "Dockerfile").stages
    assert run.arguments == ["bash", "-c", "cat <<<word"]
