"""Multi-token prediction: Meta's parallel heads, or DeepSeek-V3's sequential modules."""
