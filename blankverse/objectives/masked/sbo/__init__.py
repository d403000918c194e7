"""SpanBERT: masked spans, whose tokens are also predicted from the two states beside each span."""
