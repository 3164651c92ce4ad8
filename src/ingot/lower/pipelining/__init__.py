"""The steps `pipeline` and `defer`: multi-stage buffers, TMA and warp specialisation."""
