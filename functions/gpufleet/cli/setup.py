"""`init`, `check` and `policy`."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from gpufleet.cli.options import ConfigFile, Output, examples, load
from gpufleet.cli.output import Format, is_fitting, print_rows, say, some_of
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
    alike = defaultdict(list)
    for finding in (each for each in findings if each.result == "failed"):
        alike[replace(finding, subject="")].append(finding.subject)
    rows = [vars(each) for each in findings]
    if output is Format.table and is_fitting():  # One refusal in every region is one row.
        rows = [row for row in rows if row["result"] != "failed"]
        for finding, (subject, *others) in alike.items():
            rows.append(vars(finding) | {"subject": subject + (f" +{len(others):,}" if others else "")})
    print_rows(rows, output, brief=("subject", "call", "required", "result"), spare=["required"])
    for finding, subjects in alike.items():
        if output is Format.table:
            level = "error" if finding.fatal else "warning"
            say(f"\n{level}: {some_of(subjects)}: {finding.call}: {finding.cause}")
            if finding.blind_spot:
                say(f"  blind spot: {finding.blind_spot}")
            if finding.costs:
                say(f"  costs: {', '.join(finding.costs)}")
            if finding.fix:
                say(f"  fix: {finding.fix}")
    raise typer.Exit(1 if any(finding.fatal for finding in findings) else 0)


@commands.command(
    epilog=examples("policy", "policy --cloud aws > policy.json", "policy --stackset > member.json")
)
def policy(
    cloud: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="Only this cloud's, or `store` for the store, bus and secrets."),
    ] = None,
    stackset: Annotated[
        bool,
        typer.Option(
            "--stackset", help="A template for each AWS account: the reader role and the forwarder."
        ),
    ] = False,
    config: ConfigFile = None,
) -> None:
    """Print each cloud's least-privilege grants, ready to apply."""
    from gpufleet.access.policy import member_templates, policies
    from gpufleet.support.values import did_you_mean

    fleet = load(config)
    found = (member_templates if stackset else policies)(fleet.config, fleet.sources)
    if not found:
        raise UsageError("--stackset sets up AWS accounts, and the config has no aws source")
    if cloud and cloud.lower() not in found:
        kind = "template" if stackset else "policy"
        raise UsageError(f"the config needs no {kind} for {cloud!r}; {did_you_mean(cloud, found)}")
    for headings, text in [found[cloud.lower()]] if cloud else found.values():
        for heading in headings:
            say(f"# {heading}")
        print(text.rstrip(), flush=True)
