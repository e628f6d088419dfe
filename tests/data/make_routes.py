"""Write routed_experts.json: the experts that transformers' routers choose, in fp32.

The tokens are the longest prompt and its output in tiny_models.json, but for the last. Run it as
make_goldens.py says:

    cd tests && python -m data.make_routes
"""

import json
import tempfile
from pathlib import Path

import torch
import transformers
from tiny_models import PROMPTS, SPARSE, write_tiny_model

GOLDENS = json.loads(Path(__file__).with_name("tiny_models.json").read_text())


@torch.no_grad()
def routes_of(name):
    """Return each layer's choices, [tokens, chosen] in rising order, by the layer's number."""
    with tempfile.TemporaryDirectory() as folder:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            write_tiny_model(name, Path(folder)), dtype=torch.float32
        )
    chosen = {}
    for number, layer in enumerate(model.model.layers):

        def record(_, inputs, number=number):
            chosen[number] = inputs[1].sort().values.tolist()

        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts.register_forward_pre_hook(record)
    model(torch.tensor([PROMPTS[-1] + GOLDENS[name][-1]["output_ids"][:-1]]))
    return chosen


routes = {"method": f"transformers {transformers.__version__}, fp32"}
routes |= {
    name: routes_of(name) for name, config in SPARSE.items() if "sliding_window" not in config
}
text = json.dumps(routes, separators=(",", ":"))
Path(__file__).with_name("routed_experts.json").write_text(text + "\n")
