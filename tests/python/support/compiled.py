import torch
from torch.fx.experimental import _config as shape_config

from support.call import as_tuple


class Compiled:
    """Compiles a function whole, runs it on a `Call`'s arguments, and counts the graphs that ran."""

    def __init__(self, function, dynamic=True):
        torch.compiler.reset()
        self._ran = set()
        options = {"fullgraph": True, "dynamic": dynamic, "backend": self._backend}
        self._function = torch.compile(lambda arguments: function(**arguments), **options)

    def _backend(self, graph, inputs):
        # Calls to the backend would overcount: Dynamo starts over when it has to specialise on a float.
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

        def run(*args):
            self._ran.add(graph)
            return compiled(*args)

        return run

    @property
    def graphs(self):
        return len(self._ran)

    def __call__(self, call):
        return self.run(call.arguments)

    def run(self, arguments):
        # Otherwise sizes that happen to be equal in the first call are assumed to stay so.
        with shape_config.patch(use_duck_shape=False):
            return as_tuple(self._function(arguments))
