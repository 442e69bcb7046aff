"""A Debian root in place of the host's system folders."""

import os
import subprocess
from pathlib import Path

import pytest

import fumehood
from support import debian
from support.common import FUMEHOOD, cli, denied, output, sh

SETTINGS = {"Env": ["PATH=/usr/sbin:/usr/bin", "FROM_IMAGE=yes"], "WorkingDir": "/opt"}


@pytest.fixture(scope="module")
def layout(scratch):
    return debian.oci_layout(scratch / "debian", [debian.debian_root()], SETTINGS)


@pytest.fixture(scope="module")
def image(hood, layout):
    with debian.registry(layout, Path.home()) as name:
        assert cli("image", "pull", name).returncode == 0
    # The registry has gone, so whatever runs from here on comes from the one pull.
    return name


@pytest.fixture
def users(hood, image, workspace):
    try:
        hood.run(["true"], fumehood.Policy(image=image), user="nobody")
    except fumehood.UnsupportedHost as error:
        pytest.skip(str(error))


def test_the_images_files_variables_and_folder(hood, image, workspace):
    script = 'echo $FROM_IMAGE $PWD $HOME $(id -un) $(hostname); ! command -v gcc; touch "$1/mine"'
    result = hood.run(sh(script, workspace), fumehood.Policy(image=image))
    assert (output(result), result.denials) == ("yes /opt /root root fumehood\n", [])
    assert (workspace / "mine").stat().st_uid == os.geteuid()


@pytest.mark.parametrize("form", ["oci", "docker save", "folder"])
def test_each_form(hood, folder, workspace, layout, form):
    if form == "folder":
        (source := folder / "root").mkdir()
        tar = ["tar", "xf", debian.debian_root(), "--exclude=./dev/*", "-C", source]
        subprocess.run(tar, check=True)
    else:
        saved = form != "oci" and debian.docker_archive(folder / "a.tar", [debian.debian_root()])
        source = saved or f"oci:{layout}"
    policy = fumehood.Policy(image=str(source))

    for _ in range(2):
        output(hood.run(sh("test ! -e /etc/made && touch /etc/made && dpkg --version"), policy))


def test_each_sandbox_has_its_own_copy_and_a_fork_takes_it_along(hood, image, workspace):
    policy = fumehood.Policy(image=image, mode="overlay")
    with hood.sandbox(policy) as box, hood.sandbox(policy) as other:
        output(box.run(sh("perl -e 'rename q(/usr/share/doc), q(/doc) or die'; echo 1 >/etc/n")))
        mark = box.snapshot()
        box.write_file("/etc/n", "2\n")
        with box.fork() as twin:
            box.rollback(mark)
            seen = [it.run(sh("cat /etc/n; ls -d /doc")).stdout for it in (box, twin, other)]
        assert box.diff() == [] and cli("image", "rm", image).returncode == 125
    assert seen == [b"1\n/doc\n", b"2\n/doc\n", b""]


PACKAGE = r"""set -e; mkdir -p /tmp/p/DEBIAN /tmp/p/usr/bin; cd /tmp/p
printf 'Package: p\nVersion: 1\nArchitecture: all\nMaintainer: none\nDescription: d\n' \
    >DEBIAN/control
printf '#!/bin/sh\nadduser --system --group service\n' >DEBIAN/postinst
printf '#!/bin/sh\necho installed\n' >usr/bin/p
chmod 755 DEBIAN/postinst; chmod $1 usr/bin/p
dpkg-deb --build . ../p.deb; dpkg -i ../p.deb; adduser --disabled-password --gecos '' second
"""


@pytest.mark.parametrize("mode", ["direct", "overlay"])
def test_root_installs_a_package_and_adds_a_user(hood, image, users, mode):
    with hood.sandbox(fumehood.Policy(image=image, mode=mode)) as box:
        output(box.run(sh(PACKAGE, "4755")))
        shown = box.run(sh("p; id -un >/dev/stdout; touch ~/own; echo $HOME"), user="second")
        refused = box.run(["touch", "/etc/made"], user="service")
        switched = box.run(["su", "second", "-c", "id -un"])
        unknown = box.run(["true"], user="absent")
        capabilities = box.run(["grep", "CapEff", "/proc/self/status"], user="1234:5")

    assert output(shown) == "installed\nsecond\n/home/second\n" and output(switched) == "second\n"
    assert refused.exit_code == 1 and output(capabilities).split()[1] == "0" * 16
    assert unknown.ended == "not_started" and b"absent" in unknown.stderr


def test_a_file_call_has_its_users_permissions(hood, image, users):
    with hood.sandbox(fumehood.Policy(image=image)) as box:
        box.write_file("/tmp/own", "x", user="nobody")
        assert output(box.run(["stat", "-c%U", "/tmp/own"])) == "nobody\n"
        assert box.read_file("/etc/shadow", user="root").startswith(b"root:")
        with pytest.raises(PermissionError):
            box.read_file("/etc/shadow", user="nobody")
        with pytest.raises(fumehood.InvalidRequest, match="absent"):
            box.write_file("/tmp/own", "y", user="absent")


def test_another_users_changes_are_committed_as_the_callers(hood, image, users, workspace):
    with hood.sandbox(fumehood.Policy(image=image, mode="overlay")) as box:
        output(box.run(sh("mkdir d; echo x >d/f; chmod 4700 d/f; chown -R 99 d"), cwd="."))
        box.commit()
    made = (workspace / "d/f").stat()
    assert (made.st_uid, made.st_mode & 0o7777) == (os.geteuid(), 0o700)


def test_root_inside_does_not_pass_the_walls(hood, image, workspace, canary):
    (workspace / ".env").write_text("dummy secret")
    (workspace / "kept").write_text("kept")
    attempts = [
        f"cat {canary.path} || cat /proc/1/root/{canary.path} || cat /../..{canary.path}",
        "grep secret .env",
        "chmod 777 kept || chown 1 kept || echo x >kept || rm kept",
        "umount .env || mount -o remount,rw kept || mount -t tmpfs none /mnt",
        "unshare -U true",
        "mknod /disk b 8 0",
        "touch own; chmod u+s own",
        "cat /proc/1/environ /proc/1/maps | grep .",
        "exec 3>>/proc/sys/kernel/core_pattern",
    ]
    with hood.sandbox(fumehood.Policy(image=image, files={"protect": ["kept"]})) as box:
        results = {attempt: box.run(sh(attempt), cwd=".") for attempt in attempts}
    assert [attempt for attempt, result in results.items() if not result.exit_code] == []
    assert denied(results[attempts[0]])[0] == ("read", str(canary.path))

    granted = fumehood.Policy(image=image, files={"read": [canary.path, ".env"]})
    output(hood.run(sh(" && ".join(f"{{ {it}; }}" for it in attempts[:3])), granted, cwd="."))


def test_what_cannot_be_had_is_refused(hood, image, workspace):
    with pytest.raises(fumehood.InvalidRequest, match="image"):
        hood.run(["true"], user="nobody")
    with pytest.raises(fumehood.PolicyError, match=r"exec\.allow"):
        hood.run(["true"], fumehood.Policy(image=image, exec={"allow": ["true"]}))
    with pytest.raises(fumehood.PolicyError, match="No such file"):
        hood.run(["true"], fumehood.Policy(image="./missing"))


def test_without_a_range_of_ids_there_is_only_root(own_daemon, layout, workspace):
    """The daemon starts in a user namespace made here, as a user without a range."""
    start = ["unshare", "--map-user=54321", "--map-group=54321", *FUMEHOOD, "daemon", "start"]
    subprocess.run(start, check=True, capture_output=True)
    policy = fumehood.Policy(image=f"oci:{layout}")
    with fumehood.connect() as hood:
        assert output(hood.run(sh("touch /etc/made; id -u"), policy)) == "0\n"
        with pytest.raises(fumehood.UnsupportedHost, match="/etc/subuid"):
            hood.run(["true"], policy, user="nobody")
        for it in (policy, fumehood.Policy(image=f"oci:{layout}", mode="empty")):
            assert hood.run(["chown", "0:0", "/opt"], it).exit_code == 0
            refused = hood.run(["chown", "0:42", "/opt"], it)
            [denial] = refused.denials
            assert refused.exit_code and "42" in denial.rule and "/etc/subgid" in denial.advice


def test_an_ordinary_user_gets_back_what_other_users_were_given(hood, image, users, workspace):
    output(
        hood.run(sh("mkdir d; touch d/f; chown -R 1000:7 ."), fumehood.Policy(image=image), cwd=".")
    )
    owners = {(path.stat().st_uid, path.stat().st_gid) for path in (workspace, workspace / "d/f")}
    assert owners == {(os.geteuid(), os.getegid()) if os.geteuid() else (1000, 7)}


@pytest.mark.parametrize("user", ["root", "nobody"])
def test_ping_of_the_loopback(hood, image, users, user):
    echo = """socket(my $it, 2, 2, 1) or die $!;
        send($it, pack("C8", 8), 0, pack("S n C4 x8", 2, 0, 127, 0, 0, 1)) or die $!;
        recv($it, my $reply, 8, 0); print unpack("C", $reply)"""
    result = hood.run(["perl", "-e", echo], fumehood.Policy(image=image), user=user, timeout=30)
    assert output(result) == "0"
