"""These tests run with .venv-harnesses. No harness may report to its maker, or fetch anything."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from support import debian, mocks

EXAMPLES = Path(__file__).parents[2] / "examples/harnesses"
# mini-swe-agent reads its settings as it is imported, which is before any fixture.
_SETTINGS = tempfile.TemporaryDirectory()

# They are installed without bytecode, and would be compiled anew in every process.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)

for name in list(os.environ):
    if name.startswith(("INSPECT_", "LANGCHAIN_", "LANGSMITH_", "MSWEA_", "OPENAI_", "XDG_")):
        del os.environ[name]
os.environ |= {
    "DO_NOT_TRACK": "1",
    "HARBOR_TELEMETRY": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "MSWEA_CONFIGURED": "true",
    "MSWEA_GLOBAL_CONFIG_DIR": _SETTINGS.name,
    "MSWEA_SILENT_STARTUP": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
}


def pytest_configure(config):
    # The harnesses' own tests carry no mark, and pytest in .venv would not know this as a setting.
    config.option.asyncio_mode = "auto"


@pytest.fixture(scope="session", autouse=True)
def nothing_is_fetched():
    """What a new release adds ends at this proxy, which forwards nothing, and fails the run."""
    with mocks.Web() as proxy, pytest.MonkeyPatch.context() as patch:
        for case in (str.lower, str.upper):
            patch.setenv(case("http_proxy"), f"http://127.0.0.1:{proxy.port}")
            patch.setenv(case("https_proxy"), f"http://127.0.0.1:{proxy.port}")
            patch.setenv(case("no_proxy"), "127.0.0.1")
        yield
    assert proxy.connections == 0, proxy.targets


@pytest.fixture(scope="session")
def examples():
    return EXAMPLES


@pytest.fixture
def example(hood, workspace):
    """Runs one, and gives what it printed. It must leave no sandbox open."""

    def run(name):
        done = subprocess.run([sys.executable, EXAMPLES / name], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert hood.sandboxes() == []
        return done.stdout

    return run


@pytest.fixture(scope="session")
def base(scratch, hood):
    """Makes the name `base`, and the harnesses' default images, stand for a plain Debian."""
    layout = debian.oci_layout(scratch / "base", [debian.debian_root()])
    (scratch / "build.toml").write_text(f'[bases]\nbase = "{layout}"\n"python:*" = "{layout}"\n')
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FUMEHOOD_BUILD_CONFIG", str(scratch / "build.toml"))
        yield layout
    # An ordinary user cannot remove the files of an image's other users.
    hood.prune_images(all=True)


@pytest.fixture
def write(workspace):
    """Writes files, given by their paths in the workspace."""

    def write(files):
        for name, text in files.items():
            (workspace / name).parent.mkdir(parents=True, exist_ok=True)
            (workspace / name).write_text(text)

    return write
