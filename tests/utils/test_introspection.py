from collections import defaultdict

from fastbatch.utils.introspection import global_names, names_used, slot_names

SCALE = TOTAL = 0


class Base:
    __slots__ = ("__dict__", "__hidden", "first")


class Derived(Base):
    __slots__ = ("second",)


def test_slots_include_those_of_bases():
    assert set(slot_names(Derived)) == {"second", "first", "_Base__hidden"}


def test_fields_of_classes_written_in_c_are_listed_only_on_request():
    assert slot_names(defaultdict) == ()
    assert slot_names(defaultdict, with_c_fields=True) == ("default_factory",)


def test_global_names_include_nested_code_and_leave_out_attributes():
    def f(x):
        global TOTAL
        TOTAL = x.attribute
        return lambda: SCALE * SCALE

    assert global_names(f.__code__) == ("TOTAL", "SCALE")
    assert names_used(f.__code__, "LOAD_GLOBAL") == ("SCALE",)
