"""docs/example.ipynb in a real kernel, as far as it needs no llama.cpp. Its first cell is changed to a tiny model."""

from pathlib import Path

import nbformat
from nbclient import NotebookClient

from tests.data.conftest import byte_tokenizer
from tests.reference import tiny_model

ROOT = Path(__file__).parents[1]


def test_the_example_notebook_runs(tmp_path, monkeypatch):
    model = tiny_model(tmp_path / "model", num_hidden_layers=2)
    byte_tokenizer().save_pretrained(model)
    notebook = nbformat.read(ROOT / "docs/example.ipynb", 4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    cells[0].source = f"MODEL = {model!r}\nSTEPS = 6"
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / "ipython"))
    resources = {"metadata": {"path": tmp_path}}
    NotebookClient(notebook, timeout=300, resources=resources, skip_cells_with_tag="needs-llama-cpp").execute()

    def shown(source, kind):
        outputs = next(cell for cell in cells if source in cell.source).outputs
        return [output.data[kind] for output in outputs if kind in output.get("data", {})]

    assert "Strategy</th>" in shown("tuner.plan()", "text/html")[-1]
    (live,) = [html for html in shown("tuner.train(", "text/html") if "<progress" in html]
    assert '<progress value="6" max="6"' in live and live.count("<polyline") == 2
    assert "eval_loss</th>" in shown("tuner.train(", "text/html")[-1]
    assert "base_exact_match" in shown("tuner.evaluate(", "text/plain")[-1]
    assert "assistant" in shown("tuner.merge(", "text/plain")[-1]
    printed = "".join(output.text for output in next(cell for cell in cells if "tuner.export(" in cell.source).outputs)
    assert "llama-server --model base.gguf --lora adapter.gguf" in printed
    assert len(list(tmp_path.glob("out/served-*/adapter.gguf"))) == 1
    assert "Sample replies" in (tmp_path / "out/tickets/report.html").read_text(encoding="utf-8")
