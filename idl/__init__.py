"""The one loader of the Thrift files. Their structs, enums and services are this module's names."""

from pathlib import Path

import thriftpy2

_predict = thriftpy2.load(Path(__file__).with_name("predict.thrift"))
for _module in (_predict.store, _predict):
    globals().update({name: value for name, value in vars(_module).items() if name[0].isupper()})
