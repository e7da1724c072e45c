"""numba compiler pipelines that skip unnecessary work, to shorten a kernel's first call.

Only hooks are overridden, and none changes what the compiled code computes.
"""

import gc
from typing import Any

from llvmlite.binding import Linkage
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler


class KernelCompiler(Compiler):
    """Disables garbage collection, since compilation allocates millions of objects."""

    def compile_extra(self, function: Any) -> Any:
        was_collecting = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_collecting:
                gc.enable()


class HelperCompiler(Compiler):
    """Compiles a helper only to LLVM IR, since only the copy that a kernel links is executed.

    By default, numba optimizes it and generates machine code again at every level of the call
    graph.
    """

    def define_pipelines(self) -> Any:
        state = self.state
        state.library = _LinkOnlyLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
        return super().define_pipelines()


class _LinkOnlyLibrary(JITCodeLibrary):
    def _optimize_final_module(self) -> None:
        self._shared_module = self._final_module.clone()  # Callers link this module.
        _set_linkage(self._shared_module, Linkage.linkonce_odr)
        _set_linkage(self._final_module, Linkage.available_externally)  # Emits no machine code.


def _set_linkage(module: Any, linkage: Linkage) -> None:
    for function in module.functions:
        is_exported = function.linkage in (Linkage.external, Linkage.linkonce_odr)
        if is_exported and not function.is_declaration:
            function.linkage = linkage
