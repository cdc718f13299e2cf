"""The `generate` command. Only the text goes to the standard output."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from fusewright.tools.cli import language_models as shared
from fusewright.tools.cli.language_models import without_terminal_codes as _without_terminal_codes


def generate(
    command: typer.Context,
    model: shared.LanguageModel,
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The user's message.")],
    system: shared.System = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    max_tokens: shared.MaxTokens = 256,
    temperature: shared.Temperature = 0.0,
    top_k: shared.TopK = 0,
    top_p: shared.TopP = 1.0,
    min_p: shared.MinP = 0.0,
    repetition_penalty: shared.RepetitionPenalty = 1.0,
    presence_penalty: shared.PresencePenalty = 0.0,
    frequency_penalty: shared.FrequencyPenalty = 0.0,
    seed: shared.SamplingSeed = None,
    stop: shared.Stop = None,
    ignore_eos: Annotated[
        bool, typer.Option("--ignore-eos", help="Go on past a stop token.")
    ] = False,
    json_schema: Annotated[
        str | None,
        typer.Option(metavar="JSON|FILE", help="Reply with JSON that follows this schema."),
    ] = None,
    template_args: shared.TemplateArgs = None,
    weights: shared.Weights = None,
    adapter: shared.Adapter = None,
    context: shared.Context = None,
    target: shared.Target = "auto",
    shard: shared.Shard = True,
) -> None:
    """Write a language model's reply to a prompt."""
    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw turns off")
    options = shared.reply_options(command, json_schema=_schema(json_schema), chat=not raw)
    generator = shared.open_generator(
        model, target, weights=weights, adapter=adapter, context=context, shard=shard
    )
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    for piece in generator.stream(prompt if system is None else messages, **options):
        print(_without_terminal_codes(piece), end="", flush=True)
    print(flush=True)
    print(shared.summary(generator.statistics), file=sys.stderr)


def _schema(given: str | None) -> Any:
    is_file = given is not None and not given.lstrip().startswith("{")
    return shared.json_option(
        "--json-schema", Path(given).read_bytes() if given and is_file else given
    )
