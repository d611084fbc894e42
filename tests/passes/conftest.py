import pytest


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def card(request):
    """A real GPU, or the CPU with the facts of an H100 and no generated code."""
    if request.param == "cpu":
        request.getfixturevalue("pretend_to_be")("sm90")
    return request.param
