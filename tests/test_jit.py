"""What vecsel changes in Numba's compiler, through hooks that a new Numba may drop."""

from vecsel import jit


def test_a_part_has_machine_code_only_within_its_kernel():
    @jit.inlined
    def tripled(number):
        return 3 * number

    assert jit._compile(lambda number: tripled(number) + 1)(5) == 16
    (compiled,) = tripled.overloads.values()
    assert not compiled.library.get_pointer_to_function(compiled.fndesc.mangled_name)
