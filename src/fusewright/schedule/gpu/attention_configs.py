"""Attention's configs, and the model that ranks them."""

from fusewright.schedule.gpu.attention import attention_configs, estimate

__all__ = ["attention_configs", "estimate"]
