"""Nothing is unpickled and no model's code is run."""

import ast
from pathlib import Path

import pytest
from kombu.exceptions import ContentDisallowed

from sluice.shared.bus.celery import TRANSFER_TASK, celery_app
from tests.rig.client import Client
from tests.rig.mesh import variables
from tests.rig.reference import write_checkpoint
from tests.server import serving

ROOT = Path(__file__).parents[1]
MODULES = {
    "pickle",
    "_pickle",
    "cloudpickle",
    "dill",
    "marshal",
    "shelve",
    "joblib",
    "transformers",
}
CALLS = {"eval", "exec", "torch.load", "paddle.load", "yaml.load", "Environment", "Template"}
CALLS |= {"jinja2.Environment", "jinja2.Template"}


def unsafe_in(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from MODULES & {alias.name.partition(".")[0] for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            yield from MODULES & {(node.module or "").partition(".")[0]}
        elif isinstance(node, ast.Call):
            yield from CALLS & {ast.unparse(node.func)}
            for word in node.keywords:
                if word.arg == "allow_pickle" and ast.unparse(word.value) != "False":
                    yield word.arg


def test_no_source_file_unpickles_evaluates_or_renders_outside_the_sandbox():
    assert len(list(unsafe_in("import pickle; torch.load(f); np.load(f, allow_pickle=True)"))) == 3
    paths = [p for top in ("kernels", "services", "shared") for p in (ROOT / top).rglob("*.py")]
    assert {path: found for path in paths if (found := list(unsafe_in(path.read_text())))} == {}


def test_the_task_queue_does_not_decode_a_pickled_task(redis_url):
    with celery_app(redis_url, "0") as app, app.connection() as connection:
        app.send_task(TRANSFER_TASK, ["text"], serializer="pickle")
        consumer = app.amqp.TaskConsumer(connection, callbacks=[lambda *_: None])
        with consumer, pytest.raises(ContentDisallowed):
            connection.drain_events(timeout=30)


def test_the_code_in_a_models_folder_is_not_run(tmp_path):
    classes = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    folder = write_checkpoint(tmp_path / "model", 0, auto_map=classes)
    for name in ("custom.py", "__init__.py"):
        (folder / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with serving(folder, env=variables(swap_space=0)) as server:
        assert len(Client(server.url).generate([5, 6]).tokens) == 4
    assert not (tmp_path / "ran").exists()
