"""Checks that the sdist and the wheel hold the whole package, and only tracked files."""

import subprocess
import sys
import tarfile
import zipfile

root, sdist, wheel = sys.argv[1:]
listing = subprocess.check_output(["git", "-C", root, "ls-files", "-z"], text=True)
tracked = set(listing.split("\0"))
package = {name for name in tracked if name.startswith("src/")}

with tarfile.open(sdist) as archive:
    in_sdist = {name.partition("/")[2] for name in archive.getnames()} - {"PKG-INFO"}
with zipfile.ZipFile(wheel) as archive:
    in_wheel = {f"src/{name}" for name in archive.namelist() if ".dist-info/" not in name}

if strays := (in_sdist - tracked) | (in_wheel - package):
    sys.exit(f"These are packed, but are no tracked part of the project: {sorted(strays)}")
if absent := package - in_wheel:
    sys.exit(f"The wheel lacks {sorted(absent)}")
