"""The commands and their options. Each imports its own code when it runs, and no other's."""

import logging
from collections.abc import Callable
from typing import Annotated

import typer

from sluice.services.cli.clients.admin import admin_commands
from sluice.services.cli.clients.options import DEFAULT_URL, ApiKey, ModelOption, Url, first
from sluice.services.cli.flags import read_settings, variable_of, with_settings
from sluice.services.cli.process_setup import configure_logging
from sluice.services.cli.tools.keys import key_commands
from sluice.shared.settings import Settings

log = logging.getLogger(__name__)

# Something that the supervisor hands to its child.
INHERITED = typer.Option(None, hidden=True)
# The variables that are no field of Settings, less their prefix.
OTHER_VARIABLES = ["env_file", "stage", "url", "timeout", "system_prompt", "quick", "max_tokens"]
OTHER_VARIABLES += ["config", "scale", "warm_up", "wait", "json", "build", "paddle_index"]


def build_app() -> typer.Typer:
    app = typer.Typer(
        help="Sluice serves language models over OpenAI's API.",
        no_args_is_help=True,
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,  # Rich's table cuts long flag names short in 80 columns
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    app.callback()(_top_level)
    epilog = "Each flag is also a variable: --max-model-len is SLUICE_MAX_MODEL_LEN."
    epilog += " --config FILE reads flags from YAML. The flags of `vllm serve` work too."
    for name, service in SERVICES.items():
        app.command(name, epilog=epilog)(with_settings(service))
    for tool in (chat, bench, doctor, probe):
        app.command()(tool)
    app.add_typer(admin_commands(), name="admin")
    app.add_typer(key_commands(), name="keys")
    return app


def known_variables() -> set[str]:
    """The name of every variable that some command reads."""
    return {variable_of(name) for name in (*Settings.model_fields, *OTHER_VARIABLES)}


def _refuse_opening_by_accident(settings: Settings) -> None:
    from sluice.services.cli.environment import check_variables
    from sluice.services.cli.serve.stored_keys import check_keys_not_left_behind

    check_variables(settings, known_variables())
    check_keys_not_left_behind(settings)


def _without_seed(settings: Settings) -> Settings:
    """Drop --seed, from which several gateways would draw the same samples."""
    if settings.seed is not None:
        configure_logging("supervisor", settings.log_format)
        log.warning("--seed has no effect where gateways may be several: send `seed` in requests.")
    return settings.model_copy(update={"seed": None})


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("sluice-llm"))
        raise typer.Exit


def _top_level(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def serve(settings: Settings) -> None:
    """Serve a model: start and supervise every service."""
    from sluice.services.cli.serve.supervisor import serve_mesh

    _refuse_opening_by_accident(settings)
    if settings.api_server_count > 1:
        settings = _without_seed(settings)
    raise typer.Exit(serve_mesh(settings))


def gateway(
    settings: Settings,
    error_fd: int | None = INHERITED,
    listen_fd: int | None = INHERITED,
    run_id: str | None = INHERITED,
) -> None:
    """Run the HTTP gateway alone. Needs --redis-url."""
    if listen_fd is None:  # else its supervisor has looked
        _refuse_opening_by_accident(settings)
        settings = _without_seed(settings)
    if listen_fd is None and settings.api_server_count > 1:
        from sluice.services.cli.serve.supervisor import serve_gateways

        raise typer.Exit(serve_gateways(settings))

    from sluice.services.cli.serve.single_service import run_gateway

    run_gateway(settings, error_fd, listen_fd, run_id)


def scheduler(settings: Settings, error_fd: int | None = INHERITED) -> None:
    """Run a replica's scheduler alone. Needs --redis-url."""
    from sluice.services.cli.serve.single_service import run_scheduler

    run_scheduler(settings, error_fd)


def worker(
    settings: Settings,
    error_fd: int | None = INHERITED,
    rank: int | None = INHERITED,
    link_fds: str | None = INHERITED,
) -> None:
    """Run a replica's worker alone, with all of its ranks. Needs --redis-url."""
    from sluice.services.cli.serve.single_service import run_worker

    run_worker(settings, error_fd, rank, link_fds)


def cache_transfer(settings: Settings, error_fd: int | None = INHERITED) -> None:
    """Run a replica's transfer service alone, on its worker's machine. Needs --redis-url."""
    from sluice.services.cli.serve.single_service import run_cache_transfer

    run_cache_transfer(settings, error_fd)


def stage(
    settings: Settings,
    stage: Annotated[
        str | None, typer.Option(envvar="SLUICE_STAGE", help="Its name, if there are several.")
    ] = None,
    error_fd: int | None = INHERITED,
) -> None:
    """Run a later stage of the pipeline alone, such as speech. Needs --redis-url."""
    from sluice.services.cli.serve.single_service import run_stage

    run_stage(settings, error_fd, stage)


SERVICES: dict[str, Callable[..., None]] = {
    service.__name__.replace("_", "-"): service
    for service in (serve, gateway, scheduler, worker, cache_transfer, stage)
}


def chat(
    url: Url = DEFAULT_URL,
    model: ModelOption = None,
    api_key: ApiKey = None,
    system_prompt: Annotated[
        str | None, typer.Option(envvar="SLUICE_SYSTEM_PROMPT", help="Opens the conversation.")
    ] = None,
    quick: Annotated[
        str | None,
        typer.Option("--quick", "-q", envvar="SLUICE_QUICK", help="Send this message and exit."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(envvar="SLUICE_MAX_TOKENS", min=1, help="The longest reply.")
    ] = None,
) -> None:
    """Talk to a running server."""
    from sluice.services.cli.clients.chat import run_chat
    from sluice.services.cli.clients.client import Server

    run_chat(Server.at(url, first(api_key)), first(model), system_prompt, quick, max_tokens)


def bench(
    workloads: Annotated[
        list[str] | None,
        typer.Argument(
            help="By default single, chat, batch, prefill and rollout. There are also reasoning, "
            "long, agents, arrivals, extras and overflow."
        ),
    ] = None,
    url: Url = DEFAULT_URL,
    model: ModelOption = None,
    api_key: ApiKey = None,
    seed: Annotated[
        int, typer.Option(envvar="SLUICE_SEED", help="Change it to miss a warm prefix cache.")
    ] = 0,
    scale: Annotated[
        float,
        typer.Option(envvar="SLUICE_SCALE", help="Multiplies counts and lengths; 0.1 suits a CPU."),
    ] = 1.0,
    warm_up: Annotated[
        bool, typer.Option(envvar="SLUICE_WARM_UP", help="First run untimed, on other prompts.")
    ] = True,
    wait: Annotated[
        float, typer.Option(envvar="SLUICE_WAIT", min=0, help="Seconds to wait for the server.")
    ] = 0,
    as_json: Annotated[
        bool, typer.Option("--json", envvar="SLUICE_JSON", help="Print a JSON line a workload.")
    ] = False,
) -> None:
    """Measure any OpenAI-compatible server."""
    from sluice.services.cli.clients.bench import run_bench
    from sluice.services.cli.clients.client import Server
    from sluice.services.cli.clients.workloads import choose_workloads

    chosen = choose_workloads(workloads or [], scale)
    server = Server.at(url, first(api_key))
    run_bench(server, first(model), chosen, seed=seed, warm_up=warm_up, wait=wait, as_json=as_json)


def doctor(
    runtime: Annotated[str | None, typer.Option(help="The runtime to check, as in serve.")] = None,
    device: Annotated[str | None, typer.Option(help="The device to check, as in serve.")] = None,
    redis_url: Annotated[
        str | None, typer.Option(help="A Redis to check. Default: start a private one.")
    ] = None,
) -> None:
    """Check this machine, and say how to fix what fails."""
    from sluice.services.cli.tools.doctor import run_doctor

    flags = {"model": "unused", "runtime": runtime, "device": device, "redis_url": redis_url}
    run_doctor(read_settings(flags))


def probe(
    service: Annotated[
        str, typer.Argument(help="gateway, scheduler, worker, cache-transfer or stage.")
    ],
    liveness: Annotated[
        bool, typer.Option("--liveness", help="Fail only if restarting this service could help.")
    ] = False,
) -> None:
    """Exit with 0 if a service is up. It reads the service's own SLUICE_ variables."""
    from sluice.services.cli.tools.probe import run_probe

    run_probe(service, read_settings({"model": "unused"}), liveness)
