"""The example that opens each page runs, and every link leads somewhere."""

import re

import pytest
from test_examples import PRETRAINED, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_of(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def run_first_example(page, device, skip=0):
    """Returns its variables."""
    code, names = examples_of(page)[skip], {}
    code = code.replace('"cuda" if torch.cuda.is_available() else "cpu"', repr(device))
    exec(code.replace("import numpy as xp", "import cupy as xp") if device == "cuda" else code, names)
    return names


@pytest.mark.parametrize("page", ["rotary", "masks", "merges", "norms", "fp8", "sampling", "indexer"])
def test_examples_that_check_themselves(page, device):
    assert "\nassert " in examples_of(f"docs/{page}.md")[0]
    run_first_example(f"docs/{page}.md", device)


@pytest.mark.parametrize(
    ("page", "printed"), [("rules", "slot_mapping holds 64 at token 1, "), ("architecture", "__global__")]
)
def test_examples_that_print(page, printed, device, capsys):
    run_first_example(f"docs/{page}.md", device)
    assert printed in capsys.readouterr().out


def test_training(torch_device):
    assert run_first_example("docs/training.md", torch_device)["qkv"].grad[:, :100].any()


def test_readme(device):
    assert abs(run_first_example("README.md", device, skip=1)["out"] - 1).max() < 2e-3


def test_rope_spec():
    assert (run_first_example("docs/rope-spec.md", "cpu")["key"][1] != 1).any()


def test_attention(torch_device):
    assert len([line for line in examples_of("docs/attention.md")[0].splitlines() if line]) == 10
    names = run_first_example("docs/attention.md", torch_device)
    assert (names["decoded"] - names["prefilled"][[99, 299]]).abs().max() < 2e-3


def test_deepseek(torch_device):
    names = run_first_example("docs/deepseek.md", torch_device)
    chosen = names["chosen"][0]
    assert len(chosen.unique()) == 16
    rows = names["rows"][3::4][chosen].float()
    expected = (names["query"][0].float() @ rows.T * 512**-0.5).softmax(-1) @ rows
    assert (names["out"][0] - expected).norm() < 0.06 * expected.norm()  # the cache is FP8


def test_pytorch():
    pytest.importorskip("torch")
    assert run_first_example("docs/pytorch.md", "cpu")["key"].shape == (300, 128)


def test_switching(torch_device):
    names = run_first_example("docs/switching.md", torch_device)
    assert (names["out"][:, 0] == names["v"][:, 0]).all()  # the first query sees one key


@pytest.mark.parametrize("page", ["README.md", "docs/transformers.md", "docs/generation.md"])
def test_the_pages_patch_a_model(page, torch_device, random_model, capsys):
    code = next(code for code in examples_of(page) if "cuops.patch" in code)
    exec(code.replace(PRETRAINED, random_model).replace('"cuda"', repr(torch_device)), {})
    assert "replaced 2 attention, 2 rotary, 5 norm, 2 activation" in capsys.readouterr().out


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
