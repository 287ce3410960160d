"""What a model meets in production, beside what it was calibrated on."""

from qpass.evidence.monitor.monitor import Monitor
from qpass.evidence.monitor.status import Status

__all__ = ["Monitor", "Status"]
