from secoc.shadowing import refuse_shadowed

refuse_shadowed("gateway")

from secoc_tools.cli import main

main(prog_name="secoc")
