"""A tiny model that speaks only markup, and a client that knows its server's collector."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.rig.client import Client
from tests.rig.reference import write_checkpoint

ADMIN_KEY = "admin-kéy"
MARKUP = '<img/src="x"/onerror="window.ran=1"><script>window.ran=1</script><b>&amp;'
MODEL_NAME = f"{MARKUP} \\ model"


def write_markup_model(folder):
    write_checkpoint(folder, 0)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {f"▁{MARKUP}{n}" if n > 2 else w: n for w, n in words.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{m.content}} {% endfor %}")
    (folder / "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 6}')
    return folder


class Observed(Client):
    def __init__(self, server, collector):
        super().__init__(server.url)
        self.server, self.collector = server, collector
        self.http.headers.encoding = "utf-8"
        # A new connection for each call, so that the calls spread over the gateways.
        self.http.headers.update({"Authorization": f"Bearer {ADMIN_KEY}".encode()})
        self.http.headers["Connection"] = "close"

    def scrape(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]

        def total(name, **labels):
            found = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
            return sum(sample.value for sample in found)

        return total

    def log_lines(self):
        lines = self.server.log().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]
