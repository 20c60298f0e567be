"""The packages that give fsspec its protocols."""

import re
import sys

# Earlier releases may ignore the request to create an object only if it is absent, so that two
# writers would both win. pip readily picks a very old s3fs, to suit a boto3. An earlier adlfs
# has no `rm_file`, so nothing could be pruned or erased.
_OLDEST = {"s3fs": (2025, 3), "gcsfs": (2025, 3), "adlfs": (2026, 2)}
_PACKAGES = {
    **dict.fromkeys(["s3", "s3a"], "s3fs"),
    **dict.fromkeys(["gs", "gcs"], "gcsfs"),
    **dict.fromkeys(["az", "abfs", "abfss"], "adlfs"),
    **dict.fromkeys(["sftp", "ssh"], "paramiko"),
}


def protocol_of(url: str) -> str:
    """In a chained URL, that of the filesystem behind the caches."""
    return url.partition("://")[0].rpartition("::")[2]


def install_command(url: str) -> str:
    protocol = protocol_of(url)
    package = _PACKAGES.get(protocol, f"fsspec[{protocol}]")
    floor = ">={}.{}".format(*_OLDEST[package]) if package in _OLDEST else ""
    return f"pip install --upgrade '{package}{floor}'"


def release_of(version: str) -> tuple[int, int] | None:
    """A version's first two numbers. A build from source may say 0.0, or have none."""
    found = re.match(r"(\d+)\.(\d+)", version)
    return (int(found[1]), int(found[2])) if found else None


def check_release(filesystem: type) -> None:
    """Raises ImportError if the class comes from a release that is too old."""
    for package in {base.__module__.partition(".")[0] for base in filesystem.__mro__} & {*_OLDEST}:
        version = getattr(sys.modules[package], "__version__", "")
        release = release_of(version)
        if release is not None and (0, 0) < release < _OLDEST[package]:
            raise ImportError(f"{package} {version} is too old to keep a store safely")
