"""The step `tensorize` for products: a tile of loops as mma or wgmma instructions."""
