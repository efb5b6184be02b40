"""Long runs: python -m tests.soak kills|restarts|gateway_restarts|rotations|endurance|flood COUNT"""

import os
import sys
import tempfile
from pathlib import Path

from tests.soak.four_buses import four_buses
from tests.soak.gateway_restarts import gateway_restarts
from tests.soak.kills import kills
from tests.soak.memory import endurance, flood
from tests.soak.restarts import restarts
from tests.soak.rotations import rotations
from tests.support import Process

SOAKS = (kills, restarts, gateway_restarts, rotations, endurance, flood, four_buses)
soak = {each.__name__: each for each in SOAKS}[sys.argv[1]]
with tempfile.TemporaryDirectory() as scratch:
    os.environ |= {"SECOC_RUNTIME_DIR": scratch, "SECOC_SOFTCAN": f"{scratch}/hub"}
    hub = Process(["bus"], Path(scratch, "bus")).expect("listening")
    try:
        passed = soak(Path(scratch), *map(int, sys.argv[2:]))
    finally:
        hub.kill()
sys.exit(not passed)
