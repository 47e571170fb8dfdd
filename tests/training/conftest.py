import numpy as np
import pytest

from tests.helpers import ROOT


@pytest.fixture(scope="session", params=["recorded", pytest.param("live", marks=pytest.mark.peers)])
def pytorch(request):
    if request.param == "recorded":
        return dict(np.load(ROOT / "tests/fixtures/peers-training.npz"))
    from tests.peers import record_training

    return record_training.small()
