"""Volumes are shared between sandboxes and outlive them. A policy can also name the host."""

from secrets import token_hex

import pytest

import fumehood
from support.common import output, sh


def with_volume(name, write):
    return fumehood.Policy(volumes=[{"source": name, "target": "/data", "write": write}])


def test_a_volume_is_shared_until_it_is_removed(hood, workspace):
    writer, reader = with_volume(name := token_hex(), True), with_volume(name, False)
    output(hood.run(sh("mkdir -p /data/.git/hooks; echo kept >/data/.env"), writer))

    with hood.sandbox(reader) as box:
        assert output(box.run(["cat", "/data/.env"])) == "kept\n"
        assert box.run(["touch", "/data/new"]).exit_code != 0
        with pytest.raises(fumehood.Busy):
            hood.remove_volume(name)
    assert output(hood.run(["ls", "-A", "/data"], with_volume(token_hex(), False))) == ""

    assert name in hood.volumes()
    hood.remove_volume(name)
    assert name not in hood.volumes()
    assert output(hood.run(["ls", "-A", "/data"], reader)) == ""


@pytest.mark.parametrize("name", ["..", "../audit", "/etc", ".removed-1"])
def test_a_volumes_name_is_no_path(hood, name):
    with pytest.raises(fumehood.PolicyError, match="not a name"):
        with_volume(name, True)
    with pytest.raises(fumehood.NotFound):
        hood.remove_volume(name)


def test_the_host_name(hood, workspace):
    script = 'uname -n; cat /etc/hostname; getent hosts "$(uname -n)" | cut -d" " -f1'
    result = hood.run(sh(script), fumehood.Policy(hostname="web"))
    assert output(result).split() == ["web", "web", "127.0.0.1"]
