"""Run the demo, and save what it prints as the README's picture."""

import re
from pathlib import Path

from rich.console import Console

from secoc_tools.demo import run_demo

console = Console(record=True, width=100, force_terminal=True)
run_demo(console)
picture = console.export_svg(title="make demo")
picture = re.sub(r"@font-face \{.*?\}", "", picture, flags=re.DOTALL)  # these would load from the web
picture = re.sub(r"<!--.*?-->", "", picture)
Path(__file__).parents[1].joinpath("docs", "demo.svg").write_text(picture)
