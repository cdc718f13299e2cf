"""What the commands for language models share: their options, and how a model's text is shown."""

import json
import os
import sys
import warnings
from typing import Annotated, Any

import typer

from fusewright.errors import InputError
from fusewright.llm.generator import Generator
from fusewright.llm.options import ReplyOptions, option_names
from fusewright.llm.ranks import launched
from fusewright.llm.records import Statistics
from fusewright.tools.cli.display import printable

_LAYOUT = "\n\t"

LanguageModel = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A hub name, a checkpoint's folder, a GGUF file, or an ONNX builder's folder.",
    ),
]
Target = Annotated[str, typer.Option(help="auto, cpu, cuda[:N] or hip[:N].")]
Weights = Annotated[
    str | None, typer.Option(metavar="int4|int8|mixed", help="Quantise a checkpoint as it loads.")
]
Adapter = Annotated[
    str | None, typer.Option(metavar="LORA", help="A PEFT LoRA: its folder or hub name.")
]
Context = Annotated[int | None, typer.Option(help="The most tokens of prompt and reply together.")]
CacheBytes = Annotated[int | None, typer.Option(help="The most memory that the KV cache takes.")]
MaxSequences = Annotated[int | None, typer.Option(help="The most replies in a batch.")]
Shard = Annotated[bool, typer.Option(help="Under torchrun, cut the model over the ranks.")]

System = Annotated[str | None, typer.Option(help="A system message to put first.")]
MaxTokens = Annotated[int | None, typer.Option(min=1, help="The longest reply.")]
Temperature = Annotated[float | None, typer.Option(min=0, help="0 takes the likeliest token.")]
TopK = Annotated[int | None, typer.Option(min=0, help="Sample from this many; 0 for all.")]
TopP = Annotated[float | None, typer.Option(help="Sample from this share of probability.")]
MinP = Annotated[
    float | None, typer.Option(help="Drop tokens below this share of the likeliest one's.")
]
RepetitionPenalty = Annotated[
    float | None, typer.Option(help="Above 1, tokens of the prompt and reply grow less likely.")
]
PresencePenalty = Annotated[
    float | None, typer.Option(help="Taken from the logit of each token that the reply has.")
]
FrequencyPenalty = Annotated[
    float | None, typer.Option(help="The same, for each time that the reply has it.")
]
SamplingSeed = Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")]
Stop = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End before this text. May be repeated.")
]
TemplateArgs = Annotated[
    str | None,
    typer.Option(metavar="JSON", help="For the chat template: '{\"enable_thinking\": false}'."),
]


def open_generator(model: str, target: str, **options: Any) -> Generator:
    """Under torchrun it returns only on rank 0, so that no other prints or reads."""
    if "transformers" not in sys.modules and not launched.is_rank():
        # It would import PyTorch, which takes longer than all the rest, and which nothing needs.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    if launched.rank() and options.get("shard", True):
        os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
        warnings.simplefilter("ignore")
    generator = Generator(model, target, progress=True, **options)
    if generator.rank:
        generator.follow()
        raise typer.Exit
    return generator


def reply_options(command: typer.Context, **own: Any) -> dict[str, Any]:
    """Those of a command's options that are a reply's. A wrong one is refused before any load."""
    template_args = json_option("--template-args", command.params["template_args"])
    given = command.params | {"template_args": template_args} | own
    options = {name: given[name] for name in option_names() if given.get(name) is not None}
    ReplyOptions(**options)
    return options


def json_option(name: str, text: str | bytes | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not JSON: {error}") from None


def without_terminal_codes(text: str) -> str:
    def is_control(each: str) -> bool:
        return each not in _LAYOUT and (each < " " or "\x7f" <= each <= "\x9f")

    return "".join(printable(each) if is_control(each) else each for each in text)


def summary(counts: Statistics) -> str:
    cut = "" if counts.stopped else " The reply was cut short at its limit."
    return (
        f"Read {counts.prompt_tokens:,} tokens in {counts.first_token_seconds:.2f} s, and wrote "
        f"{counts.tokens:,} at {counts.tokens_per_second:,.1f} tokens/s.{cut}"
    )
