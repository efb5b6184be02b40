from secoc_tools.cli import main

main(prog_name="secoc")
