import pytest
from support import saved


@pytest.fixture(scope="package")
def content(tmp_path_factory):
    """Of a session that was saved for `saved.X`."""
    saved.session().save(path := tmp_path_factory.mktemp("saved") / "m.faltung", {"x": saved.X})
    return path.read_bytes()


@pytest.fixture
def path(content, tmp_path):
    (path := tmp_path / "m.faltung").write_bytes(content)
    return path
