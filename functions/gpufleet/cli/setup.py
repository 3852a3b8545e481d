"""`init`, `check` and `policy`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli.options import ConfigFile, Output, examples, load
from gpufleet.cli.output import Format, print_rows, say
from gpufleet.errors import UsageError

commands = typer.Typer()


@commands.command(epilog=examples("init", "init --config prod.toml"))
def init(config: ConfigFile = None) -> None:
    """Write a commented config from the credentials on this machine. Never overwrites one."""
    from gpufleet.access.init import starter_config
    from gpufleet.config import DEFAULT_FILE, find_config
    from gpufleet.support.redaction import shown_path

    path = find_config(config) or Path(DEFAULT_FILE)
    text, found = starter_config()
    try:
        with path.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise UsageError(f"cannot create {shown_path(path)}: {error.strerror}; nothing was written") from None
    if found:
        say(f"Wrote {path} for {', '.join(found)}. Next: gpufleet check, then gpufleet sync.")
    else:
        say(f"Wrote {path}. No credentials were found: fill in a [[source]], then run gpufleet check.")


@commands.command(epilog=examples("check", "check -o json"))
def check(output: Output = Format.table, config: ConfigFile = None) -> None:
    """Try every call of every source, the store and the bus. Exit 1 if a required one fails."""
    findings = load(config).check()
    print_rows([vars(f) for f in findings], output, brief=("subject", "call", "required", "result"))
    for finding in findings:
        if finding.result == "failed" and output is Format.table:
            level = "error" if finding.fatal else "warning"
            say(f"\n{level}: {finding.subject}: {finding.call}: {finding.cause}")
            if finding.blind_spot:
                say(f"  blind spot: {finding.blind_spot}")
            if finding.costs:
                say(f"  costs: {', '.join(finding.costs)}")
            if finding.fix:
                say(f"  fix: {finding.fix}")
    raise typer.Exit(1 if any(finding.fatal for finding in findings) else 0)


@commands.command(epilog=examples("policy", "policy --cloud aws > policy.json", "policy --cloud store"))
def policy(
    cloud: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this cloud's, or `store` for the store, bus and secrets."),
    ] = None,
    config: ConfigFile = None,
) -> None:
    """Print each cloud's least-privilege grants, ready to apply."""
    from gpufleet.access.policy import own_statements
    from gpufleet.clouds import cloud_named
    from gpufleet.support.values import did_you_mean

    fleet = load(config)
    policies = {}
    for name in dict.fromkeys(source.cloud for source in fleet.sources):
        declared = cloud_named(name)
        policies[name] = declared.title, declared.policy([s for s in fleet.sources if s.cloud == name])
    if statements := own_statements(fleet.config.store, fleet.config.bus, fleet.sources):
        document = json.dumps({"Version": "2012-10-17", "Statement": statements}, indent=2)
        policies["store"] = "The store, bus and secrets, for syncing without the CDK stack", document
    if cloud and cloud.lower() not in policies:
        raise UsageError(f"the config needs no policy for {cloud!r}; {did_you_mean(cloud, policies)}")
    for title, text in [policies[cloud.lower()]] if cloud else policies.values():
        say(f"# {title}")
        print(text.rstrip(), flush=True)
