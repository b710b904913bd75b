from functools import partial

import pytest

from support.rewritten import Outcome


@pytest.fixture
def after(tmp_path):
    return partial(Outcome, tmp_path)
