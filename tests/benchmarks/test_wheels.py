"""`make wheels`' limit, and which of its wheels an offline machine takes."""

import zipfile

import pytest

from tests.benchmarks.scripts import script

offline, wheels = script("offline"), script("wheels")


def write_wheel(folder, name, version, *requirements):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        lines = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
        lines += [f"Requires-Dist: {requirement}" for requirement in requirements]
        wheel.writestr(f"{name}-{version}.dist-info/METADATA", "\n".join(lines))
        wheel.writestr(f"{name}-{version}.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true")


def test_a_package_of_the_machines_is_replaced_only_if_it_does_not_suit(tmp_path):
    write_wheel(tmp_path, "absent", "1", "mpmath", "filelock>=999")
    write_wheel(tmp_path, "mpmath", "999")
    write_wheel(tmp_path, "filelock", "999")
    taken = offline.lacking_wheels(tmp_path, ["absent"])
    assert [address.rpartition("/")[2].partition("-")[0] for address in taken] == ["absent", "filelock"]


@pytest.mark.slow
def test_a_package_that_is_nowhere_is_named(tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)absent.*make wheels"):
        offline.lacking_wheels(tmp_path, ["absent"])


def test_the_checkout_counts_towards_the_64_mib(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(wheels, "checkout_bytes", lambda: 2 * 2**20)
    with (tmp_path / "large-1-py3-none-any.whl").open("wb") as wheel:
        wheel.truncate(61 * 2**20)
        wheels.check_size(tmp_path)
        assert "63.0 MiB" in capsys.readouterr().out
        wheel.truncate(63 * 2**20)
        with pytest.raises(SystemExit, match="large"):
            wheels.check_size(tmp_path)
