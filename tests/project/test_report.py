import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("matplotlib")

SCRIPT = Path(__file__).parents[1] / "benchmarks" / "report.py"


def report(folder, run):
    (folder / "bench.json").write_text(json.dumps(run))
    command = [sys.executable, SCRIPT, folder / "bench.json", "--docs", folder / "docs"]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def benchmark(name, microseconds):
    labels = {"op": "Fp8Einsum", "shape": "T = 1", "name": name, "traffic": 8_000_000}
    return {"extra_info": labels, "stats": {"median": microseconds / 1e6}}


def test_tables_replace_the_old_ones_and_show_a_loss(tmp_path):
    page, readme = tmp_path / "docs/performance.md", tmp_path / "README.md"
    page.parent.mkdir()
    readme.write_text("Before <!-- speeds -->9.99x<!-- end --> between <!-- model -->9.99x<!-- end --> after")
    page.write_text("# Method\n\n")
    machine = {"gpu": "Some GPU", "versions": {"torch": "1.2"}}
    others = [benchmark("Slow peer", 9), benchmark("Quick peer", 3), benchmark("copy", 2)]
    for own in (8, 4):
        result = report(tmp_path, {"machine_info": machine, "benchmarks": [benchmark("cuops", own), *others]})
        assert result.returncode == 0, result.stderr

    text = page.read_text()
    assert text.startswith("# Method\n\n")
    assert text.count("Some GPU, torch 1.2") == text.count("| T = 1 |") == 1
    assert "| T = 1 | 4.00 | 9.00 | 3.00 | 2.00 | 2000 | 0.75x | 0.50x |" in text
    assert page.with_suffix(".png").read_bytes().startswith(b"\x89PNG")
    assert readme.read_text().endswith(
        "| `Fp8Einsum` | Quick peer | 1 | 0.75x | 0.75x to 0.75x |\n"
        "<!-- end --> between <!-- model -->(not measured)<!-- end --> after"
    )
    assert "9.99" not in readme.read_text()


def test_a_run_without_a_gpu_changes_nothing(tmp_path):
    result = report(tmp_path, {"machine_info": {"versions": {}}, "benchmarks": [benchmark("cuops", 1)]})
    assert result.returncode == 1
    assert "bench.json needs to be the result of `make bench` on a GPU" in result.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["bench.json"]
