"""Importing this keeps ONNX Runtime and OpenVINO from reporting usage. They read these when they are imported."""

import os

os.environ.update(ORT_DISABLE_TELEMETRY="1", CI="true")
