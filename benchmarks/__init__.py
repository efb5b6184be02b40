import sys

sys.modules["asammdf"] = (
    None  # python-can would load it, which a program without the extra `mf4` never pays for
)
