"""A tiny model that speaks only markup, and a client that knows its server's collector."""

import copy
import json
import secrets

import httpx
from prometheus_client.parser import text_string_to_metric_families

from tests.deploy.compose import ROOT
from tests.rig.client import Client
from tests.rig.reference import write_checkpoint
from tests.support import wait_for

ADMIN_KEY = "admin-kéy"
MARKUP = '<img/src="x"/onerror="window.ran=1"><script>window.ran=1</script><b>&amp;'
MODEL_NAME = f"{MARKUP} \\ model"
MONITORING = ROOT / "deploy/monitoring"
DASHBOARDS = [json.loads(path.read_text()) for path in sorted(MONITORING.glob("dashboards/*"))]
PANELS = [panel for board in DASHBOARDS for panel in board["panels"]]


def write_markup_model(folder):
    write_checkpoint(folder, 0)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    words = tokenizer["model"]["vocab"]
    tokenizer["model"]["vocab"] = {f"▁{MARKUP}{n}" if n > 2 else w: n for w, n in words.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "chat_template.jinja").write_text("{% for m in messages %}{{m.content}} {% endfor %}")
    (folder / "generation_config.json").write_text('{"temperature": 0, "max_new_tokens": 6}')
    return folder


def new_caller(sampled=True):
    """A trace's id, the caller's span, and the header that names both."""
    trace, span = secrets.token_hex(16), secrets.token_hex(8)
    return trace, span, {"traceparent": f"00-{trace}-{span}-0{int(sampled)}"}


class Spans(dict):
    """By name."""

    def __init__(self, spans):
        super().__init__((span.name, span) for span in spans)
        self.all = spans


def is_listed(span, title):
    """Whether it has the service and the tag that this table of a dashboard asks Jaeger for."""
    ((search,),) = [p["targets"] for p in PANELS if (p["type"], p["title"]) == ("table", title)]
    name, value = search["tags"].split("=")
    found = (span.attributes | {"error": span.failed}).get(name)
    return span.service == search["service"] and str(found).lower() == value.lower()


def whole_trace(collector, trace, names, caller="", slack=0):
    """Wait for these spans. The trace must be one tree, with each span within its parent's time.

    A replica hears of an abort after the gateway, so its spans may then end `slack` seconds later.
    """

    def arrived():
        spans = collector.trace(trace)
        known = {caller, *(span.id for span in spans)}
        is_whole = set(names) <= {s.name for s in spans} and all(s.parent in known for s in spans)
        return is_whole and spans

    try:
        spans = wait_for(arrived, names)
    except AssertionError as error:
        raise AssertionError(f"{error}, with {[s.name for s in collector.trace(trace)]}") from None
    by_id = {span.id: span for span in spans}
    assert len(by_id) == len(spans) and sum(span.parent == caller for span in spans) == 1
    for span in spans:
        outer = by_id.get(span.parent, span)
        assert outer.start <= span.start <= span.end <= outer.end + slack, (outer, span)
    return Spans(spans)


class Observed(Client):
    def __init__(self, server, collector, store):
        super().__init__(server.url)
        self.server, self.collector, self.store = server, collector, store
        self.http.headers.encoding = "utf-8"
        # A new connection for each call, so that the calls spread over the gateways.
        self.http.headers.update({"Authorization": f"Bearer {ADMIN_KEY}".encode()})
        self.http.headers["Connection"] = "close"

    def traced(self, headers):
        """The same client, sending these headers too."""
        other = copy.copy(self)
        other.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        other.http.headers = self.http.headers.copy()
        other.http.headers.update(headers)
        return other

    def scrape(self):
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples]

        def total(name, **labels):
            found = [s for s in samples if s.name == name and labels.items() <= s.labels.items()]
            return sum(sample.value for sample in found)

        return total

    def settled_scrape(self):
        """Scrape until both gateways' counts are in: each adds its own when it answers."""
        return [self.scrape() for _ in range(24)][-1]

    def log_lines(self):
        lines = self.server.log().split("\n")[:-1]
        return [json.loads(line) for line in lines if line.startswith("{")]
