"""Converts a server's report of an unused GPU into a Python warning."""

import warnings

from askwhy.v1.attribution_pb2 import Explanation
from askwhy.v1.model_pb2 import DescribeResponse, PredictResponse


class DeviceWarning(RuntimeWarning):
    """A model runs on the CPU although its machine has a GPU."""


def warn_about_device[Response: (DescribeResponse, Explanation, PredictResponse)](
    response: Response,
) -> Response:
    """Issue `response.device_warning`, if it is set, and return `response`."""
    if response.device_warning:
        # One location for all calls, so that the default filter shows each message once.
        warnings.warn(response.device_warning, DeviceWarning, stacklevel=1)
    return response
