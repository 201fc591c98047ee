"""One module per command, with its options, its logic and its text output."""

# Importing a module registers its command. `--help` lists them in this order.
# isort: off
from jaxrisk.cli.commands import solve as solve
from jaxrisk.cli.commands import frontier as frontier
from jaxrisk.cli.commands import evaluate as evaluate
from jaxrisk.cli.commands import compare as compare
from jaxrisk.cli.commands import export as export
from jaxrisk.cli.commands import run as run
from jaxrisk.cli.commands import report as report
from jaxrisk.cli.commands import listing as listing
