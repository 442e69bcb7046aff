import pytest


@pytest.fixture
def task(folder, monkeypatch):
    """Writes files into the task's folder, which is the current one, and returns that."""
    (root := folder / "task").mkdir()
    monkeypatch.chdir(root)

    def write(text=None, /, **others):
        for name, content in ({"compose.yaml": text} | others).items():
            if content is not None:
                (root / name).parent.mkdir(parents=True, exist_ok=True)
                (root / name).write_text(content)
        return root

    return write
