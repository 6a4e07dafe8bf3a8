"""The package, as on a system that has none of the calls that Linux adds."""

from support import run_python


def test_import_and_threads_need_nothing_of_linux():
    source = """
        import os, pathlib, numpy as np, platformdirs, tempfile
        for name in ("sched_getaffinity", "register_at_fork", "fork", "sysconf", "geteuid", "O_NONBLOCK"):
            vars(os).pop(name, None)
        read_text = pathlib.Path.read_text
        def without_proc(path, *arguments, **options):
            if path.parts[1:2] in (("proc",), ("sys",)):
                raise FileNotFoundError(path)
            return read_text(path, *arguments, **options)
        pathlib.Path.read_text = without_proc
        import exact8, exact8.graph.running.engine
        a = np.ones((600, 256), np.uint8)
        layer = exact8.MatMul().configure(a, a.T)
        print({int(value) for threads in (None, 3) for value in np.unique(layer.run(a, threads=threads))})
    """
    assert run_python(source) == "{256}"
