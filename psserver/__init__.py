"""A parameter server for Keras models on a few machines. These names are the whole public API."""

from psserver.client.client import Client
from psserver.client.predict import PredictClient
from psserver.config.spec import ClusterSpec
from psserver.errors import PSError, UploadRefused

__all__ = ["Client", "ClusterSpec", "PSError", "PredictClient", "UploadRefused"]
