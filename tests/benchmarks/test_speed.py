import json
import subprocess
import sys

import pytest

# The command, with a tiny network in one row and an implementation that fails in the other.
SCRIPT = """
import sys
from benchmarks import speed
from benchmarks.workloads import Workload

rows = {
    "good": Workload("smoke", "train", ((2, 16, 16),)),
    "bad": Workload("smoke", "restorer", ((1, 0, 0),)),
}
speed.create_workloads = lambda reduced: rows
speed.compute_roofline_ms = lambda workload: 1.0
speed.measure_peak_throughput = speed.count_operations = lambda *_: None
sys.exit(speed.main())
"""


def test_speed_compares_losses_and_isolates_a_failed_row(tmp_path, pytestconfig):
    path = tmp_path / "speed.json"
    command = [sys.executable, "-c", SCRIPT, "bad", "good", "--repeats=1", f"--json={path}"]
    process = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert process.returncode == 1 and path.exists(), process.stderr
    bad, good = json.loads(path.read_text())
    assert bad["ours_ms"] is None and "must have shape" in bad["ours_error"]
    assert (good["name"], good["size"]) == ("good", "2×16×16") and good["device"]
    assert good["speedup"] == pytest.approx(good["peer_ms"] / good["ours_ms"])
    assert good["ours_relative_difference"] < (1e-5 if good["device"] == "cpu" else 1e-2)
