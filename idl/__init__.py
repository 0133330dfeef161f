"""The one loader of the Thrift files. Their structs, enums and services are this module's names."""

from pathlib import Path

import thriftpy2

# An included file is loaded once, so all share the structs of store.thrift.
_modules = [thriftpy2.load(Path(__file__).with_name(f"{name}.thrift")) for name in ("predict", "shards", "fits")]
for _module in (_modules[0].store, *_modules):
    globals().update({name: value for name, value in vars(_module).items() if name[0].isupper()})
