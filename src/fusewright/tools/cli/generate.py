"""The `generate` command. Only the text goes to the standard output."""

import sys
from typing import Annotated

import typer

from fusewright.llm.generator import Generator
from fusewright.llm.replies import Statistics
from fusewright.llm.sampling import Sampling
from fusewright.tools.cli.display import printable

_LAYOUT = "\n\t"


def generate(
    model: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A hub name, a checkpoint's folder, or an ONNX builder's folder."
        ),
    ],
    prompt: Annotated[str, typer.Option("--prompt", "-p", help="The user's message.")],
    system: Annotated[str | None, typer.Option(help="A system message to put first.")] = None,
    raw: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, with no chat template.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 256,
    temperature: Annotated[float, typer.Option(min=0, help="0 takes the likeliest token.")] = 0.0,
    top_k: Annotated[int, typer.Option(min=0, help="Sample from this many; 0 for all.")] = 0,
    top_p: Annotated[float, typer.Option(help="Sample from this share of probability.")] = 1.0,
    seed: Annotated[int | None, typer.Option(min=0, help="Makes sampling repeatable.")] = None,
    weights: Annotated[
        str | None, typer.Option(metavar="int4|int8", help="Quantise a checkpoint as it loads.")
    ] = None,
    context: Annotated[
        int | None, typer.Option(help="The most tokens of prompt and reply together.")
    ] = None,
    target: Annotated[str, typer.Option(help="auto, cpu, cuda[:N] or hip[:N].")] = "auto",
) -> None:
    """Write a language model's reply to a prompt."""
    if raw and system is not None:
        raise typer.BadParameter("--system needs the chat template, which --raw turns off")
    Sampling(temperature, top_k, top_p, seed)  # refused before the model is loaded
    if "transformers" not in sys.modules:
        # It would import PyTorch, which takes longer than all the rest, and which nothing needs.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    generator = Generator(model, target, weights=weights, context=context, progress=True)
    messages = [{"role": "system", "content": system or ""}, {"role": "user", "content": prompt}]
    for piece in generator.stream(
        prompt if system is None else messages,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        chat=not raw,
    ):
        print(_without_terminal_codes(piece), end="", flush=True)
    print(flush=True)
    print(_summary(generator.statistics), file=sys.stderr)


def _without_terminal_codes(text: str) -> str:
    def is_control(each: str) -> bool:
        return each not in _LAYOUT and (each < " " or "\x7f" <= each <= "\x9f")

    return "".join(printable(each) if is_control(each) else each for each in text)


def _summary(counts: Statistics) -> str:
    cut = "" if counts.stopped else " The reply was cut short at its limit."
    return (
        f"Read {counts.prompt_tokens:,} tokens in {counts.first_token_seconds:.2f} s, and wrote "
        f"{counts.tokens:,} at {counts.tokens_per_second:,.1f} tokens/s.{cut}"
    )
