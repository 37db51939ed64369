"""The native library finds what the processor has. If it found less, every result would be right, but slow."""

from funcrnn.engine.runtime import compiler, kernels


def test_the_library_agrees_with_the_compiler_about_this_processor():
    defines, names = compiler.find().defines, [found.name for found in kernels.instruction_sets()]
    for name, macro in {"avx512": "__AVX512VL__", "avx2": "__AVX2__", "neon": "__aarch64__"}.items():
        assert name in names or not defines(macro)
