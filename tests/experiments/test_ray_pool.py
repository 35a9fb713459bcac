"""An end-to-end test of `xlvin compare --ray`, on a single-node cluster that is restricted to this machine."""

import os
import shutil
import subprocess
import sys
from tempfile import TemporaryDirectory

import fault_injection
import pytest

from xlvin.experiments.directory import read_finished_runs

pytest.importorskip("ray")

# Starts a cluster, and runs `xlvin compare` on it with the working directory argv[1] and the arguments argv[2:].
CLUSTER_SCRIPT = """
import subprocess, sys, ray
resources = {"num_cpus": 1, "object_store_memory": 10**8}
context = ray.init("local", include_dashboard=False, _node_ip_address="127.0.0.1", **resources)
command = [sys.executable, "-m", "xlvin", "compare", *sys.argv[2:], "--ray", context.address_info["gcs_address"]]
exit_code = subprocess.run(command, cwd=sys.argv[1], timeout=240).returncode
ray.shutdown()
sys.exit(exit_code)
"""
# Installed as sitecustomize.py, which every Python process of the cluster imports at startup. Its audit hook logs and
# rejects the `socket` calls below for any host other than this machine. It does not see Ray's native connections.
NETWORK_GUARD_SOURCE = """
import os, socket, sys

def reject_external_host(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname", "socket.gethostbyaddr"):
        host = arguments[0]
    else:
        return
    if host not in (None, "127.0.0.1", "::1", "localhost", socket.gethostname()):
        with open(os.path.expanduser("~/rejected_hosts.log"), "a") as file:
            print(host, sys.argv, file=file)
        raise OSError(f"This test forbids network access to {host}.")

sys.addaudithook(reject_external_host)
"""


def test_ray_pool_uploads_env_module_and_returns_results_and_failures(tmp_path):
    home_directory = tmp_path / "home"
    project_directory = tmp_path / "project"
    home_directory.mkdir()
    project_directory.mkdir()
    (home_directory / "sitecustomize.py").write_text(NETWORK_GUARD_SOURCE)
    # Without this file, Ray queries the cloud providers' metadata servers, even with usage reporting disabled.
    (home_directory / "ray_bootstrap_config.yaml").write_text("{}")
    shutil.copy(fault_injection.__file__, project_directory / "my_env.py")
    # The env fails on reset if a file is named after the seed. The file's text selects the fault.
    # The error message of seed 2 shows where the worker imported the env from, and which files were uploaded.
    faults_by_seed = {1: "exit", 2: "raise in {module_path} with files {cwd_entries}", 3: "hang"}
    for seed, fault in faults_by_seed.items():
        (project_directory / str(seed)).write_text(fault)
    (project_directory / ".secret").touch()
    compare_arguments = (
        "my_env:Faulty-v0 --env-kwarg fault_directory=. --agent dqn --seeds 4 --steps 20 --episodes 1 --out out "
        "--timeout 4"
    )
    with TemporaryDirectory() as ray_temp_directory:  # tmp_path is too long for the paths of Ray's Unix sockets
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
            "HOME": str(home_directory),
            "PYTHONPATH": str(home_directory),
            "RAY_TMPDIR": ray_temp_directory,
            "RAY_USAGE_STATS_ENABLED": "0",
            # On every OS, this makes Ray use the loopback address instead of detecting the machine's external address.
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        command = [sys.executable, "-c", CLUSTER_SCRIPT, project_directory, *compare_arguments.split()]
        result = subprocess.run(command, cwd=home_directory, env=environment, capture_output=True, text=True)
        assert "seed 1: The process exited with status 3" in result.stderr, result.stderr
        assert f"seed 2: RuntimeError: raise in {ray_temp_directory}" in result.stderr
        assert "seed 3: Timed out" in result.stderr
        assert ".secret" not in result.stderr
    assert result.returncode == 1
    assert list(read_finished_runs(project_directory / "out")) == [("dqn", 0)]
    assert (project_directory / "out" / "report.html").exists()
    assert not (home_directory / "rejected_hosts.log").exists()
