"""Makes a bare `mysqld` work, for trying dynopt by hand.

The environment's mysqld reads build/env/etc/my.cnf, which no other server does. It gets its own
data, with the table and the user that sysbench expects by default, and a private socket.
"""

import hashlib
import os
import shutil
import stat
import sys
from pathlib import Path

from dynopt_eval.paths import BUILD

# Every `make` and `activate` runs this module, and few of them create the data.
lazy from dynopt_eval import datasets, quick, servers, specs, workloads

DATA = BUILD / "sandbox"


def socket_path() -> Path:
    """Outside the checkout, whose path may be too long for a socket."""
    directory = Path(f"/tmp/dynopt-{os.geteuid()}")
    directory.mkdir(mode=0o700, exist_ok=True)
    found = directory.lstat()
    if found.st_uid != os.geteuid() or found.st_mode != stat.S_IFDIR | 0o700:
        sys.exit(f"{directory} is not a private directory of yours; remove it")
    return directory / f"{hashlib.sha256(bytes(BUILD)).hexdigest()[:8]}.sock"


def create_data() -> None:
    workload = workloads.create(specs.WorkloadSpec(tables=1, rows=10_000))
    partial = DATA.with_suffix(".partial")
    shutil.rmtree(partial, ignore_errors=True)
    servers.copy_data(datasets.dataset(quick.SERVERS["mysql"], [workload]), partial)
    partial.rename(DATA)


def main() -> None:
    socket = socket_path()
    if not DATA.exists():
        create_data()
    options = [f'datadir="{DATA}"', f"socket={socket}", "skip-networking", "mysqlx=OFF"]
    if os.geteuid() == 0:
        options.append("user=root")
    file = BUILD / "env/etc/my.cnf"
    file.parent.mkdir(exist_ok=True)
    file.write_text("\n".join(["[mysqld]", *options, "[client]", f"socket={socket}", ""]))
    if "--print-socket" in sys.argv:
        print(socket)


if __name__ == "__main__":
    main()
