from contextlib import closing

import pytest

from tests.suppliers.mixed import plan_mixed
from tests.suppliers.workbench import Workbench


@pytest.fixture
def workbench(tmp_path, open_bus):
    with closing(Workbench(plan_mixed(tmp_path))) as made:
        yield made
