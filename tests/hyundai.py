"""The next version of the corpus's Hyundai DBC."""

from tests.support import message


def changed_in_five_ways(dbc):
    """Horn is added, ODS13 removed, SAS11 rescaled, HUD receives EMS15, and ACU no longer EMS12."""
    text = dbc.read_text()
    blocks = {block.split()[2].rstrip(":"): block for block in text.split("\n\n") if block.startswith("BO_ ")}
    text = text.replace(blocks["ODS13"], message("Horn", 0x5F3, 8, "CLU", "ACU"))
    text = text.replace(blocks["SAS11"], blocks["SAS11"].replace("(0.1,", "(0.2,"))
    text = text.replace(blocks["EMS15"], blocks["EMS15"].rstrip() + ",HUD")
    return text.replace(blocks["EMS12"], blocks["EMS12"].replace("ACU,", "").replace(",ACU", ""))
