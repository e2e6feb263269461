"""`checked_copy.py SOURCE TARGET [--fsync]`: a one-thread copy with CRC-32 and SHA-256."""

import hashlib
import os
import sys
import zlib

crc, sha256 = 0, hashlib.sha256()
with open(sys.argv[1], "rb") as source, open(sys.argv[2], "wb") as target:
    while chunk := source.read(4 << 20):
        crc = zlib.crc32(chunk, crc)
        sha256.update(chunk)
        target.write(chunk)
    if "--fsync" in sys.argv:
        target.flush()
        os.fsync(target.fileno())
print(crc, sha256.hexdigest())
