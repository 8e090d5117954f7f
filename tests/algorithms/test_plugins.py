"""A user's definitions are registered under the right names, and reach other processes."""

import pytest

from domainbed_ext import algorithms, plugins
from domainbed_ext.errors import UnknownName, UserError
from tests.support import shapes_plugin

pytestmark = pytest.mark.usefixtures("own_registries")


def test_a_class_that_its_module_does_not_register_is_registered_by_unpacking():
    algorithms.register_algorithm(shapes_plugin.Plain)
    packed = plugins.pack("Plain", "ImageFolder")
    # This is the state of another process that has only imported the module.
    del algorithms._CLASSES["Plain"]
    with pytest.raises(UnknownName, match="Plain"):
        algorithms.get_algorithm_class("Plain")
    plugins.unpack(packed)
    assert algorithms.get_algorithm_class("Plain") is shapes_plugin.Plain


def test_a_name_that_is_taken_and_a_class_that_is_no_algorithm_are_refused():
    with pytest.raises(UserError, match=r"CMCL.*domainbed_ext\.algorithms\.cmcl"):
        algorithms.register_algorithm(type("CMCL", (algorithms.ERM,), {}))
    with pytest.raises(UserError, match=r"Stranger.*Algorithm"):
        algorithms.register_algorithm(type("Stranger", (), {}))
