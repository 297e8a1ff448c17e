"""Writes the parts of the manual that come from the code: the two references, and the schema of scenarios."""

import ast
import inspect
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import click

import cluster
from cluster.client.function import LoadedFunction
from cluster.client.op_info import OpInfo
from cluster.client.parallel import ParallelDevice, ParallelTensor
from cluster.commands.main import tfcluster
from cluster.control.programs.run import Run
from cluster.scenario.drill.result import DrillResult, DrillRun

ROOT = Path(__file__).parent.parent
MAIN = ["Cluster", "Task", "Fault", "Client", "Tensor", "Variable", "Function", "launch", "drill"]
# Users get these from calls, and never import them.
RESULTS = [Run, DrillResult, DrillRun, LoadedFunction, ParallelDevice, ParallelTensor, OpInfo]
PUBLIC = [*(getattr(cluster, name) for name in dict.fromkeys([*MAIN, *cluster.__all__])), *RESULTS]
MADE_BY_USERS = [cluster.Cluster]
# An indented block after a blank line.
EXAMPLE = re.compile(r"(?<=\n\n)(?: {4}.*(?:\n+(?= {4})|$))+", re.MULTILINE)


def members(kind):
    """Its public methods and properties, with those of its bases that have no entry of their own."""
    found = {}
    for base in kind.__mro__:
        if base is kind or (base.__module__.startswith("cluster.") and base not in PUBLIC):
            for name, member in vars(base).items():
                if not name.startswith("_") and (isinstance(member, property) or inspect.isroutine(member)):
                    found.setdefault(name, getattr(kind, name))
    return found


def signature(name, function):
    """As its source spells it, so that every Python gives the same."""
    is_property = isinstance(function, property)
    definition = ast.parse(textwrap.dedent(inspect.getsource(function.fget if is_property else function))).body[0]
    result = ast.unparse(definition.returns)
    if is_property:
        return f"{name}: {result}"
    arguments = re.sub(r"^(self|cls)(, /)?(, )?", "", ast.unparse(definition.args))
    return f"{name}({arguments})" + (f" -> {result}" if result != "None" and "Iterator" not in result else "")


def prose(thing):
    # A dataclass without a docstring gets its signature for one.
    if not (text := inspect.getdoc(thing)) or re.match(r"\w+\(", text):
        sys.exit(f"{getattr(thing, 'fget', thing).__qualname__} has no docstring")
    return EXAMPLE.sub(lambda block: f"```python\n{textwrap.dedent(block[0])}\n```", text)


def api():
    yield "# Python reference"
    yield (
        "`make reference` writes this page from the docstrings. Import these names from `cluster`; those from `Run` on "
        'are only returned by calls. A `TaskLike` is a name such as "worker:0", or a `Task`. A `TasksLike` may also be '
        "a job's name or a list. In the examples, `cluster` has two workers and a `ps`, and `client` is its client."
    )
    yield " · ".join(f"[{thing.__name__}](#{thing.__name__.lower()})" for thing in PUBLIC)
    for thing in PUBLIC:
        yield f"## {thing.__name__}"
        if thing in MADE_BY_USERS or not inspect.isclass(thing):
            yield f"`{signature(thing.__name__, thing.__init__ if inspect.isclass(thing) else thing)}`"
        yield prose(thing)
        for name, member in members(thing).items() if inspect.isclass(thing) else ():
            yield from (f"### {thing.__name__}.{name}", f"`{signature(name, member)}`", prose(member))


def commands():
    context = click.Context(tfcluster, info_name="tfcluster")
    names = tfcluster.list_commands(context)
    yield "# Command reference"
    yield (
        "`make reference` writes this page from the commands' own help. Every command also takes `--help`, and `-v` or "
        "`-vv` to say what it is doing. [Clusters](clusters.md#exit-status) has the exit statuses."
    )
    yield " · ".join(f"[{name}](#{name})" for name in names)
    for name in names:
        command = tfcluster.get_command(context, name)
        arguments = [usage(one) for one in command.params if isinstance(one, click.Argument)]
        options = [one for one in command.params if isinstance(one, click.Option) and one.name != "verbose"]
        yield f"## {name}"
        yield f"`{' '.join(['tfcluster', name, *['[OPTIONS]'] * bool(options), *arguments])}`"
        yield inspect.cleandoc(command.help)
        if options:
            yield "\n".join(["| Option | Meaning |", "|---|---|", *map(option_row, options)])


def usage(argument):
    word = argument.metavar or argument.name.upper() + "..." * (argument.nargs == -1)
    return word if argument.required else f"[{word}]"


def option_row(option):
    choices = "|".join(getattr(option.type, "choices", ()))
    value = "" if option.is_flag else f" {option.metavar or choices or option.name.upper()}"
    default = f" Default: {option.default}." if option.show_default else ""
    if not option.help:
        sys.exit(f"{option.opts[-1]} has no help")
    cells = f"`{', '.join(option.opts)}{value}`", option.help + default
    return "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |"


def pages():
    schema = subprocess.check_output([sys.executable, "-m", "cluster", "schema"], text=True)
    return {"api.md": "\n\n".join(api()) + "\n", "commands.md": "\n\n".join(commands()) + "\n", "schema.json": schema}


if __name__ == "__main__":
    for file, text in pages().items():
        (ROOT / "docs" / file).write_text(text, "utf-8")
