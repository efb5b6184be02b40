"""Vehicles in which the message Door is routed from the bus a to b, and perhaps further."""

from tests.support import message


def routed_vehicle(folder, buses, *routes, can_id=0x100):
    """`buses` gives each bus's DBC length and settings for Door, which are None where it is plain."""
    text = 'format = 3\ngateway.node = "G"\nkey_service.node = "G"\n'
    for number, (bus, (length, keys)) in enumerate(buses.items()):
        sender = "G" if number else "Source"
        dbc = message("Door", can_id, length, sender, f"On_{bus}")
        (folder / f"{bus}.dbc").write_text(
            dbc.replace(": 0|", ": 8|") if "header_bytes" in (keys or "") else dbc
        )
        text += f'[buses.{bus}]\ndbc = "{bus}.dbc"\ndata_bitrate = 2_000_000\nmin_mac_bits = 24\n'
        if keys is not None:
            text += f"messages.Door = {{ {keys} }}\n"
    for source, target, action, *selection in routes:
        chosen = selection[0] if selection else 'messages = ["Door"]'
        text += f'[[routes]]\nfrom = "{source}"\nto = "{target}"\naction = "{action}"\n{chosen}\n'
    (folder / "vehicle.toml").write_text(text)
    return folder / "vehicle.toml"
