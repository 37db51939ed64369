"""The thread team on pools that are free, full or late, and the count of cores under a quota."""

import math
import os
import pathlib
import shlex
import subprocess

import pytest

from funcrnn.engine.runtime import cores

HERE = pathlib.Path(__file__).parent
NATIVE = HERE.parents[2] / "funcrnn/engine/runtime/native"


def test_all_work_is_done_once_whatever_the_pool_does(tmp_path):
    compiler, program = shlex.split(os.environ.get("CXX", "c++")), tmp_path / "threads_check"
    sources = [HERE / "threads_check.cc", NATIVE / "threads.cc"]
    subprocess.run([*compiler, "-std=c++17", "-pthread", "-I", NATIVE, *sources, "-o", program], check=True)
    for pool in ("free", "full", "late"):
        subprocess.run([program, pool], check=True, timeout=60)


def version_1(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": f"{quota}\n", f"{folder}/cpu.cfs_period_us": "50000\n"}


V1, V2 = "cgroup cgroup rw,cpu,cpuacct", "cgroup2 cgroup2 rw,nsdelegate"


@pytest.mark.parametrize(
    ("groups", "root", "kind", "files", "expected"),
    [
        ("0::/", "/", V2, {"cpu.max": "150000 100000\n"}, 1.5),
        ("0::/a/b", "/", V2, {"a/cpu.max": "200000 100000\n", "a/b/cpu.max": "max 100000\n"}, 2),
        ("0::/a/b", "/", V2, {"a/cpu.max": "400000 100000\n", "a/b/cpu.max": "50000 100000\n"}, 0.5),
        ("0::/a", "/", V2, {"b/cpu.max": "100000 100000\n"}, math.inf),
        ("5:cpuset:/b\n4:cpu,cpuacct:/a/b\n0::/", "/", V1, {**version_1("a", 150000), **version_1("a/b", -1)}, 3),
        ("4:cpu,cpuacct:/pod/1/a", "/pod/1", V1, {**version_1(".", 200000), **version_1("a", 100000)}, 2),
        ("4:cpu,cpuacct:/", "/pod/1", V1, version_1(".", 200000), 4),
        ("4:cpu,cpuacct:/", "/", V1, version_1(".", -1), math.inf),
        ("4:cpuset:/", "/", "cgroup cgroup rw,cpuset", version_1(".", 50000), math.inf),
    ],
)
def test_the_quota_is_the_smallest_on_the_way_to_the_root(tmp_path, groups, root, kind, files, expected):
    for name, text in files.items():
        (path := tmp_path / "control groups" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    (tmp_path / "cgroup").write_text(groups + "\n")
    mount = f"37 36 0:33 {root} {tmp_path}/control\\040groups rw,relatime shared:9 - {kind}\n"
    (tmp_path / "mountinfo").write_text("22 1 8:1 / / rw - ext4 /dev/sda1 rw\n" + mount)
    assert cores.cpu_quota(tmp_path) == expected


def test_a_system_with_no_control_groups_has_no_quota(tmp_path):
    assert cores.cpu_quota(tmp_path) == math.inf


@pytest.mark.parametrize(("quota", "expected"), [(0.2, 1), (2.5, 3), (100, 8), (math.inf, 8)])
def test_a_quota_limits_the_cores(monkeypatch, quota, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    assert cores.cores() == expected
